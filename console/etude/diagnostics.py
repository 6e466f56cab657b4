"""The checks of a workspace and its rig: all of them for `etude doctor`, and the preconditions of a session."""

import shutil
from collections.abc import Iterator

from etude_calibration.camera_check import check_cameras
from etude_core.config.rig_config import RigConfig
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace
from etude_robot.factory import RIG_BACKENDS
from etude_robot.rigs.checks import CheckResult, require_checks_passed

MIN_FREE_BYTES = 10**9


def check_disk_space(workspace: Workspace) -> CheckResult:
    """Check that the workspace's file system has `MIN_FREE_BYTES` free."""
    free_bytes = shutil.disk_usage(workspace.root).free
    if free_bytes < MIN_FREE_BYTES:
        text = f"Only {free_bytes / 1e9:.1f} GB is free under {workspace.root}; free at least 1 GB."
        return CheckResult("disk", "fail", text)
    return CheckResult("disk", "ok", f"{free_bytes / 1e9:.0f} GB free")


def check_devices(workspace: Workspace, config: RigConfig) -> Iterator[CheckResult]:
    """Check the arms and the cameras while holding the workspace's lock. Nothing is enabled or moved."""
    backend = RIG_BACKENDS[config.kind]
    with workspace.acquire_lock():
        yield from backend.run_checks(workspace, config)
        yield from backend.check_leaders(config)
        yield from backend.check_geometry(workspace, config)
        try:
            yield from check_cameras(workspace, config)
        except EtudeError as error:
            yield CheckResult("cameras", "fail", str(error))


def require_rig_ready(workspace: Workspace, config: RigConfig, uses_policy: bool) -> None:
    """Raise `EtudeError` unless there is disk space, and a policy (if `uses_policy`) or an operator can drive."""
    backend = RIG_BACKENDS[config.kind]
    results = backend.check_geometry(workspace, config) if uses_policy else backend.check_leaders(config)
    require_checks_passed(check_disk_space(workspace), *results)
