"""Finding an arm's port, and giving new servos their IDs and baud rate."""

import contextlib
from pathlib import Path

from etude_calibration.prompter import Prompter
from etude_core.errors import EtudeError
from etude_robot.drivers.dynamixel import registers as reg
from etude_robot.drivers.dynamixel.bus import DEFAULT_BAUD_RATE, SETUP_MAX_ATTEMPTS, DynamixelBus
from etude_robot.drivers.koch.calibration import JOINT_NAMES, SERVO_IDS
from etude_robot.drivers.koch.servo_setup import SERVO_MODELS, ArmDevice

# In order: Etude's rate, the factory default, and the rest.
_SEARCH_BAUD_RATES = (
    DEFAULT_BAUD_RATE,
    57_600,
    115_200,
    2_000_000,
    3_000_000,
    4_000_000,
    9600,
)


def find_port(name: str, prompter: Prompter, device_directory: Path) -> Path:
    """Return the entry of `device_directory` that disappears when the operator unplugs the arm `name`."""
    prompter.prompt_operator("Plug in every arm.")
    connected_ports = set(device_directory.glob("*"))
    prompter.prompt_operator(f"Unplug the USB cable of {name}.")
    removed_ports = connected_ports - set(device_directory.glob("*"))
    if len(removed_ports) != 1:
        raise EtudeError(
            f"{len(removed_ports)} ports left {device_directory}, not one; "
            f"unplug only {name}, and wait a second before Enter."
        )
    prompter.prompt_operator("Plug it back in.")
    return removed_ports.pop()


def set_up_motor(device: ArmDevice, joint: str, prompter: Prompter) -> None:
    """Find the only connected servo at any baud rate, and give it the ID of `joint` and the default baud rate."""
    index = JOINT_NAMES.index(joint)
    prompter.prompt_operator(f"{device.name}: connect the board to the {joint} servo alone, and power it.")
    device.open_bus().close()  # raises a specific error if the port is missing
    for baud_rate in _SEARCH_BAUD_RATES:
        with contextlib.closing(DynamixelBus(device.port, baud_rate)) as bus:
            models_by_id = bus.scan_servos()
            if len(models_by_id) > 1:
                raise EtudeError(f"{device.name}: {len(models_by_id)} servos answer; connect {joint} alone.")
            for servo_id, model in models_by_id.items():
                if model != SERVO_MODELS[device.role][index]:
                    raise EtudeError(
                        f"{device.name}: that is model {model}; {joint} is model {SERVO_MODELS[device.role][index]}."
                    )
                bus.write(reg.TORQUE_ENABLE, {servo_id: 0})
                bus.send(reg.ID, {servo_id: SERVO_IDS[index]})
                bus.ping(SERVO_IDS[index], SETUP_MAX_ATTEMPTS)  # its EEPROM is busy for a moment
                bus.send(reg.BAUD_RATE, {SERVO_IDS[index]: reg.BAUD_RATES.index(DEFAULT_BAUD_RATE)})
                bus.ping(SERVO_IDS[index])  # the baud rate must not change until that packet is transmitted
        if models_by_id:
            break
    with contextlib.closing(device.open_bus()) as bus:
        if not bus.ping(SERVO_IDS[index], SETUP_MAX_ATTEMPTS):
            raise EtudeError(f"{device.name}: no servo answers as {joint}; check its power and cable.")
