"""The calibration steps for Koch arms."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import tomlkit

from etude_calibration import joints, latency, motor_setup
from etude_calibration.steps.context import StepContext, StepResult, select_names
from etude_core.config.rig_config import load_rig_config
from etude_core.storage.atomic_io import write_atomically
from etude_core.storage.workspace import Workspace
from etude_robot.drivers.koch.calibration import JOINT_NAMES, Calibration
from etude_robot.drivers.koch.servo_setup import ArmDevice, list_devices
from etude_robot.rigs.koch import connect_koch, make_koch_spec


def _select_arms(context: StepContext, followers_only: bool = False) -> list[ArmDevice]:
    devices = {
        device.name: device
        for device in list_devices(context.workspace, context.config)
        if device.role == "follower" or not followers_only
    }
    return [devices[name] for name in select_names(context.device_names, devices)]


def calibrate_joints(context: StepContext) -> StepResult:
    """Calibrate each selected arm, and keep its previous calibration file with the suffix `.previous`."""
    store = context.workspace.calibration_store
    for device in _select_arms(context):
        calibration, geometry = joints.calibrate_joints(device, context.prompter)
        if device.calibration_path.exists():
            write_atomically(device.calibration_path.with_suffix(".previous"), device.calibration_path.read_bytes())
        calibration.save(device.calibration_path)
        store.write(f"{device.name}.geometry", geometry)
        if device.role == "follower":  # the stored joint values now denote other poses
            store.delete("home")
            store.delete("park")
    return StepResult("The joints are calibrated.", "calibrate latency")


def measure_geometry(context: StepContext) -> StepResult:
    """Measure and store the zero positions and directions of each selected follower's joints."""
    for device in _select_arms(context, followers_only=True):
        geometry = joints.measure_geometry(device, context.prompter)
        context.workspace.calibration_store.write(f"{device.name}.geometry", geometry)
    return StepResult("The geometry is measured.", "calibrate latency")


def restore_calibration(context: StepContext) -> StepResult:
    """Write each selected arm's calibration file to its servos."""
    for device in _select_arms(context):
        joints.restore_calibration(device, context.prompter)
    return StepResult("The servos hold their files' calibration.", "doctor")


def set_up_motors(context: StepContext) -> StepResult:
    """Set the ID and the baud rate of each selected servo, from the gripper to the base."""
    joint_names = select_names([context.joint_name] if context.joint_name else [], reversed(JOINT_NAMES))
    for device in _select_arms(context):
        for joint_name in joint_names:
            motor_setup.set_up_motor(device, joint_name, context.prompter)
    return StepResult("The servos have their IDs; chain them together again.", "calibrate joints")


def find_ports(context: StepContext) -> StepResult:
    """Find each selected arm's serial port and write it to `rig.toml`, preserving its comments and letter case."""
    root = context.workspace.root
    path = context.workspace.rig_config_path
    for device in _select_arms(context):
        port = motor_setup.find_port(device.name, context.prompter, device.port.parent)
        document = tomlkit.parse(path.read_text(encoding="utf-8-sig"))
        table = document
        for key in ("arms", device.name.removesuffix(f"_{device.role}")):
            table = table[next(raw_key for raw_key in table if raw_key.lower() == key)]
        port_key = next(raw_key for raw_key in table if raw_key.lower() == device.role)
        table[port_key] = str(port.relative_to(root) if port.is_relative_to(root) else port)
        write_atomically(path, tomlkit.dumps(document).encode())
    return StepResult(f"The ports are in {path}.", "calibrate joints")


def measure_latency(context: StepContext) -> StepResult:
    """Oscillate each base joint, and store the actuation latency and each camera's latency."""
    context.prompter.prompt_operator(
        f"Each base will oscillate by {latency.EXCITATION_AMPLITUDE_DEG:.0f} degrees each way. "
        "Clear the space and keep out of view."
    )
    with connect_koch(context.workspace, context.config, raw_timestamps=True) as (arms, cameras):
        result = latency.measure_latency(make_koch_spec(context.config, arms), arms, cameras)
        arms.disable_torque()
    context.workspace.calibration_store.write("latency", result)
    camera_text = ", ".join(f"camera {name} {1000 * delay_s:.0f} ms" for name, delay_s in result.cameras.items())
    return StepResult(f"Latency: actuation {1000 * result.actuation:.0f} ms, {camera_text}.", "doctor")


def validate_calibration_files(workspace: Workspace, paths: Sequence[Path]) -> Iterator[Path]:
    """Yield each valid file of `paths`, or of the rig's arms if it is empty. Raise at the first invalid file."""
    if not paths:
        config = load_rig_config(workspace.rig_config_path)
        paths = [device.calibration_path for device in list_devices(workspace, config)]
    for path in paths:
        Calibration.load(path)
        yield path
