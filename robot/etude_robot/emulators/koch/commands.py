"""The Koch emulator's standard input commands, which inject faults and move the arms as an operator would."""

import math

import mujoco
import numpy as np

from etude_core.errors import EtudeError
from etude_robot.drivers.dynamixel import registers as reg
from etude_robot.drivers.koch.calibration import JOINT_NAMES
from etude_robot.emulators.common.cameras import SceneCameras
from etude_robot.emulators.common.commands import CommandInterpreter, parse_choice, parse_number, stdin_command
from etude_robot.emulators.koch.dynamixel_bus import EmulatedBus
from etude_robot.emulators.koch.dynamixel_servo import EmulatedServo
from etude_robot.emulators.koch.initial_state import ARM_NAMES
from etude_robot.emulators.koch.scene import BASE_POSITIONS_M
from etude_robot.emulators.koch.simulation import KochSimulation
from etude_robot.emulators.koch.tasks import READY_POSE_RAD, TASKS


class KochCommands(CommandInterpreter):
    def __init__(self, simulation: KochSimulation, buses: dict[str, EmulatedBus], cameras: SceneCameras) -> None:
        super().__init__(cameras)
        self._simulation = simulation
        self._buses = buses

    def _get_servo(self, arm: str, joint: str) -> EmulatedServo:
        return self._simulation.servos[parse_choice(arm, ARM_NAMES)][
            JOINT_NAMES.index(parse_choice(joint, JOINT_NAMES))
        ]

    @stdin_command("status", ": the task's success label, and each joint's true angle, goal (degrees) and torque")
    def get_status(self) -> dict[str, object]:
        arms = {
            arm: {
                "angles": [math.degrees(servo.angle) for servo in servos],
                "goals": [math.degrees(servo.goal_angle) for servo in servos],
                "torque": [servo.torque_enabled for servo in servos],
                "watchdog": [servo[reg.BUS_WATCHDOG] for servo in servos],
            }
            for arm, servos in self._simulation.servos.items()
        }
        return {
            "task": self._simulation.task,
            "succeeded": self._simulation.succeeded,
            "demonstrating": self._simulation.is_demonstrating,
            **arms,
        }

    @stdin_command(
        "leaps",
        ": the joint and size of each follower goal over 8 degrees from both the previous goal and the joint",
    )
    def list_goal_jumps(self) -> dict[str, object]:
        joints = [pair for arm in ARM_NAMES[:2] for pair in enumerate(self._simulation.servos[arm])]
        return {"leaps": [(joint, math.degrees(jump)) for joint, servo in joints for jump in servo.goal_jumps]}

    @stdin_command("task", "NAME [SEED]: select the task, and sample its layout and lighting")
    def reset_task(self, name: str, seed: str = "0") -> dict[str, object]:
        episode_seed = int(parse_number(seed, 0, 1e9))
        self._simulation.task = parse_choice(name, TASKS)
        self._simulation.cancel_manual_motion()
        self._simulation.reset_scene(episode_seed)
        self._cameras.select_lighting(seed=episode_seed)
        return {"instruction": TASKS[name].instruction}

    @stdin_command("ready", ": move the leaders to the ready pose")
    def move_to_ready_pose(self) -> None:
        for side in BASE_POSITIONS_M:
            self._simulation.queue_manual_motion(f"{side}_leader", np.array(READY_POSE_RAD), 1.0)

    @stdin_command("demonstrate", ": run the task's script on the leaders, from the current state")
    def start_demonstration(self) -> None:
        self._simulation.start_demonstration()

    @stdin_command("release", ": stop a demonstration and every queued motion")
    def release_arms(self) -> None:
        self._simulation.cancel_manual_motion()

    @stdin_command("move", "ARM SECONDS and six angles in degrees: move a leader or a follower without torque")
    def move_arm(self, arm: str, seconds: str, *degrees: str) -> None:
        if len(degrees) != len(JOINT_NAMES):
            raise EtudeError(f"move needs {len(JOINT_NAMES)} angles, but got {len(degrees)}")
        angles = np.radians([parse_number(angle, -360, 360) for angle in degrees])
        self._simulation.queue_manual_motion(parse_choice(arm, ARM_NAMES), angles, parse_number(seconds, 0, 600))

    @stdin_command("loss", "SHARE: drop this fraction of packets in each direction")
    def set_packet_loss(self, probability: str) -> None:
        for bus in self._buses.values():
            bus.packet_loss_probability = parse_number(probability, 0, 1)

    @stdin_command("unplug", "ARM: disconnect its USB cable")
    def disconnect_arm(self, arm: str) -> None:
        self._buses[parse_choice(arm, ARM_NAMES)].disconnect_port()

    @stdin_command("plug", "ARM: reconnect its USB cable")
    def connect_arm(self, arm: str) -> None:
        self._buses[parse_choice(arm, ARM_NAMES)].connect_port()

    @stdin_command("overload", "ARM JOINT: shut a servo down until it is rebooted")
    def overload_servo(self, arm: str, joint: str) -> None:
        self._get_servo(arm, joint).shut_down(32)

    @stdin_command("heat", "ARM JOINT DEGREES: set a servo's temperature")
    def set_temperature(self, arm: str, joint: str, degrees: str) -> None:
        self._get_servo(arm, joint)[reg.PRESENT_TEMPERATURE] = int(parse_number(degrees, 0, 100))

    @stdin_command("kill", "ARM JOINT: cut a servo's power")
    def power_off_servo(self, arm: str, joint: str) -> None:
        self._get_servo(arm, joint).is_powered_off = True

    @stdin_command("revive", "ARM JOINT: switch a servo off and on")
    def power_cycle_servo(self, arm: str, joint: str) -> None:
        self._get_servo(arm, joint).is_powered_off = False
        self._get_servo(arm, joint).reboot()

    @stdin_command("factory", "ARM JOINT: swap a servo for a new one, with ID 1 at 57,600 baud")
    def replace_servo(self, arm: str, joint: str) -> None:
        self._get_servo(arm, joint).factory_reset()

    @stdin_command("reverse", "ARM JOINT: refit a servo so that it counts the other way")
    def reverse_servo(self, arm: str, joint: str) -> None:
        self._get_servo(arm, joint).direction *= -1
        self._get_servo(arm, joint).reboot(0)

    @stdin_command("latency", "camera|actuation MILLISECONDS: delay frames or motion")
    def set_latency(self, stage: str, milliseconds: str) -> None:
        seconds = parse_number(milliseconds, 0, 500) / 1000
        if parse_choice(stage, ("camera", "actuation")) == "camera":
            self._cameras.latency_s = seconds
        else:
            self._simulation.actuation_latency_s = seconds

    @stdin_command(
        "board",
        "X Y Z [TILT_X TILT_Y]: set the ChArUco board's pose (mm, degrees), its top edge facing away from the arms",
    )
    def set_board_pose(self, x: str, y: str, z: str, tilt_x: str = "0", tilt_y: str = "0") -> None:
        quaternion = np.zeros(4)
        euler_angles = np.radians([parse_number(tilt_x, -90, 90), parse_number(tilt_y, -90, 90), -90])
        mujoco.mju_euler2Quat(quaternion, euler_angles, "xyz")
        self._cameras.board_pose = np.array(
            [*(parse_number(value, -2000, 2000) / 1000 for value in (x, y, z)), *quaternion]
        )
