"""Maps a function over items, in this process or on a Ray cluster."""

import os
from collections.abc import Callable, Iterable, Iterator

from etude_core.errors import EtudeError


def map_in_parallel[Item](
    function: Callable[[Item], None], items: Iterable[Item], ray_address: str | None, cpus_per_task: int = 1
) -> Iterator[None]:
    """Call `function` on each item, and yield once for each completed call.

    With a `ray_address`, `function` must be importable by the workers and must write its results to a shared disk.
    """
    if ray_address is None:
        yield from map(function, items)
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise EtudeError('Ray is not installed; run `pip install ".[ray]"` in Etude\'s directory.') from None
    try:
        ray.init(ray_address, log_to_driver=False)
        task = ray.remote(_call_function).options(num_cpus=cpus_per_task)
        pending = [task.remote(function, item) for item in items]
        while pending:
            completed, pending = ray.wait(pending)
            ray.get(completed)
            yield None
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise EtudeError(f"Ray at {ray_address} failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        ray.shutdown()


def _call_function[Item](function: Callable[[Item], None], item: Item) -> None:
    function(item)
