"""A rig of one or two Koch arms."""

import contextlib
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from etude_core.config.rig_config import RigConfig
from etude_core.errors import EtudeError
from etude_core.schema.robot_spec import RobotSpec
from etude_core.storage.calibration_store import Latency
from etude_core.storage.workspace import Workspace
from etude_robot.cameras.stream import CameraSet
from etude_robot.control.clocks import RealTimeClock
from etude_robot.drivers.dynamixel import registers as reg
from etude_robot.drivers.dynamixel.bus import BusTimeoutError
from etude_robot.drivers.koch import servo_setup
from etude_robot.drivers.koch.arms import KochArms, load_geometry
from etude_robot.drivers.koch.calibration import SERVO_IDS, Calibration
from etude_robot.interfaces import Rig
from etude_robot.rigs.backend import RigBackend
from etude_robot.rigs.checks import MISSING_LEADER_RESULT, CheckResult, run_check
from etude_robot.rigs.spec_builder import make_base_spec


def make_koch_spec(rig_config: RigConfig, arms: KochArms) -> RobotSpec:
    """Return the spec of `arms`, which need not be connected."""
    return replace(make_base_spec(rig_config, arms.action_space.names, arms.action_space), clearance=arms.clearance)


@contextlib.contextmanager
def connect_koch(
    workspace: Workspace, rig_config: RigConfig, raw_timestamps: bool = False
) -> Iterator[tuple[KochArms, CameraSet]]:
    """Connect the cameras and then the arms, so that everything is validated before torque is enabled.

    With `raw_timestamps`, the measured camera latencies are not subtracted from the frames' timestamps.
    """
    arms = KochArms(workspace, rig_config)
    with contextlib.closing(CameraSet(workspace, rig_config, {} if raw_timestamps else None)) as cameras:
        cameras.wait_for_frames()
        arms.connect()
        with contextlib.closing(arms):
            yield arms, cameras


def _check_servos(device: servo_setup.ArmDevice, temperature_limit_c: int) -> str:
    calibration = Calibration.load(device.calibration_path)
    with contextlib.closing(device.open_bus()) as bus:
        try:
            servo_setup.identify_servos(bus, device)
            servo_setup.check_calibration(bus, device, calibration)
            servo_setup.read_positions_and_offsets(bus, device, calibration)
            torque_enabled, errors = bus.read(SERVO_IDS, reg.TORQUE_ENABLE, reg.HARDWARE_ERROR_STATUS)
            (temperatures_c,) = bus.read(SERVO_IDS, reg.PRESENT_TEMPERATURE)
        except BusTimeoutError:
            raise EtudeError(f"{device.name} loses too many packets; check its cables.") from None
    faults = servo_setup.describe_servo_faults(errors, torque_enabled, expect_torque=False)
    faults += servo_setup.describe_overheated_servos(temperatures_c, temperature_limit_c)
    if faults:
        raise EtudeError(f"{device.name}: {'; '.join(faults)}; let it rest, then switch it off and on.")
    return f"6 servos, calibrated, at most {max(temperatures_c)} °C"


class KochRigBackend(RigBackend):
    """The backend of `kind = "koch"`."""

    def make_spec(self, workspace: Workspace, config: RigConfig) -> RobotSpec:
        """Return the spec that `config` and the arms' calibration files define."""
        return make_koch_spec(config, KochArms(workspace, config))

    @contextlib.contextmanager
    def open_rig(self, workspace: Workspace, config: RigConfig) -> Iterator[Rig]:
        """Connect the cameras and the arms. The leaders, if any, are the teleoperator."""
        with connect_koch(workspace, config) as (arms, cameras):
            yield Rig(
                name=config.kind,
                spec=make_koch_spec(config, arms),
                clock=RealTimeClock(config.rate_hz),
                arm=arms,
                cameras=cameras,
                teleoperator=arms if arms.leaders else None,
            )

    def run_checks(self, workspace: Workspace, config: RigConfig) -> Iterator[CheckResult]:
        """Check each arm's servo models, calibration, errors and temperatures, and that latency is measured."""
        for device in servo_setup.list_devices(workspace, config):
            yield run_check(device.name, partial(_check_servos, device, config.limits.temperature_c))
        if not workspace.calibration_store.read("latency", Latency):
            yield CheckResult("latency", "todo", "Not measured; run `etude calibrate latency`.")

    def check_leaders(self, config: RigConfig) -> Iterator[CheckResult]:
        """Yield a result if a follower has no leader."""
        if any(not arm.leader for arm in config.arms.values()):
            yield MISSING_LEADER_RESULT

    def check_geometry(self, workspace: Workspace, config: RigConfig) -> Iterator[CheckResult]:
        """Yield a result for each follower whose geometry is not measured.

        An operator can teleoperate with nominal geometry, but only the safety filter keeps a policy off the table.
        """
        for device in servo_setup.list_devices(workspace, config)[: len(config.arms)]:
            with contextlib.suppress(EtudeError):  # `run_checks` reports an invalid calibration
                calibration = Calibration.load(device.calibration_path)
                if not load_geometry(workspace.calibration_store, device.name, calibration):
                    text = f"Before a policy drives {device.name}, run `etude calibrate geometry`."
                    yield CheckResult(f"{device.name} geometry", "todo", text)
