"""The clocks of the control loop: real time, and lock step for simulation."""

import time
from typing import Protocol


class Clock(Protocol):
    """The time source that paces the control loop."""

    @property
    def is_lock_step(self) -> bool:
        """Whether time advances only at a tick, so that the loop may block on other processes."""

    @property
    def scheduled_time(self) -> float:
        """The time in seconds at which the current tick was due."""

    def now(self) -> float:
        """Return the time in seconds from an arbitrary origin."""

    def advance_tick(self) -> None:
        """Block until the next tick is due."""


class RealTimeClock:
    """A `Clock` that ticks at `rate_hz` on the monotonic clock."""

    is_lock_step = False

    def __init__(self, rate_hz: float) -> None:
        self._period_s = 1 / rate_hz
        self.scheduled_time = self.now()
        self._tick_start_time = self.scheduled_time

    def now(self) -> float:
        """Return the monotonic time in seconds."""
        return time.monotonic()

    def advance_tick(self) -> None:
        """Sleep until one period after the start of the previous tick."""
        # An overrun is never caught up: a burst of ticks would exceed the speed limits.
        self.scheduled_time = self._tick_start_time + self._period_s
        self._tick_start_time = max(self.scheduled_time, self.now())
        time.sleep(max(0.0, self.scheduled_time - self.now()))


class LockStepClock:
    """A `Clock` whose time advances by `1 / rate_hz` at each tick, without sleeping."""

    is_lock_step = True

    def __init__(self, rate_hz: float) -> None:
        self._rate_hz = rate_hz
        self._tick_count = 0

    @property
    def scheduled_time(self) -> float:
        """The current time in seconds, since a tick is never late."""
        return self.now()

    def now(self) -> float:
        """Return the simulated time in seconds."""
        return self._tick_count / self._rate_hz

    def advance_tick(self) -> None:
        """Advance the simulated time by one period."""
        self._tick_count += 1
