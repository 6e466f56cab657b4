"""A real-time robot process: 12 joints that lag behind absolute targets, two cameras and a leader."""

import numpy as np

from etude_core.transport.service import run_service
from etude_robot.control.clocks import RealTimeClock
from etude_robot.control.loop import ControlLoop
from etude_robot.interfaces import ArmReading, Frame, Rig
from tests.support.factories import BIMANUAL, render_slider_frame


class FakeArms:
    fault = None

    def __init__(self, clock):
        self.clock = clock
        self.joints = self.targets = np.full(12, -0.1)

    def read(self):
        self.joints = self.joints + 0.6 * (self.targets - self.joints)
        return ArmReading(self.joints, self.clock.now())

    def send(self, action):
        self.targets = action

    def capture_frames(self, required):
        views = zip(BIMANUAL.cameras, self.joints[::6], strict=True)
        return {camera.name: Frame(render_slider_frame(camera, joint), self.clock.now()) for camera, joint in views}

    def get_action(self):
        return np.linspace(0.3, 0.9, 12)

    def mirror_action(self, action):
        pass

    def get_state_at(self, time):
        return self.joints

    def disable_torque(self, interrupted):
        return True


def main(launch):
    clock = RealTimeClock(BIMANUAL.rate_hz)
    arms = FakeArms(clock)
    ControlLoop(Rig(name="pair", spec=BIMANUAL, clock=clock, arm=arms, cameras=arms, teleoperator=arms), launch).run()


run_service(main)
