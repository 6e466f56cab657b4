"""Stream Motion's packet encoding and the emulated controller's protocol checks, without real time."""

import struct

import numpy as np
import pytest

from etude_robot.drivers.fanuc import packets
from etude_robot.drivers.fanuc.alarms import format_alarm
from etude_robot.drivers.fanuc.j3_coupling import to_controller_angles
from etude_robot.drivers.fanuc.packets import HEADER_STRUCT
from etude_robot.sim.headless_rendering import use_headless_rendering

with use_headless_rendering():
    from etude_robot.emulators.fanuc.controller import EmulatedFanucController
    from etude_robot.emulators.fanuc.rmi_server import (
        ERROR_INVALID_SEQUENCE,
        ERROR_QUEUE_FULL,
        ERROR_SERVO_OFF,
        RmiServer,
    )
    from etude_robot.emulators.industrial.simulation import WorkcellSimulation

JOINTS = np.array([1.5, -20, 30.25, 0, -90, 180])
DOUBLES = "3ff8000000000000 c034000000000000 403e400000000000 0000000000000000 c056800000000000 4066800000000000"


def test_packets_match_fanuc_driver():
    """These are the bytes that `stream.cpp` of fanuc_driver 2.2.0 sends, compiled with its `packets.hpp`."""
    examples = {
        "00000002 00000003": HEADER_STRUCT.pack(packets.TYPE_STOP, 3),
        "000000c8 00000003": HEADER_STRUCT.pack(packets.START_PACKET_TYPES["fanuc"], 3),
        "00000007 00000003 00000001" + "00" * 16: packets.encode_capability(packets.TYPE_GET_CAPABILITY),
        "00000003 00000003 00000002 00000001": packets.LIMITS_REQUEST_STRUCT.pack(packets.TYPE_LIMITS, 3, 2, 1),
        "000000cb 00000003" + "00000000 00000000 00000001 00000000" * 32: packets.EMPTY_IO_MAP_PACKET,
        f"000000c9 00000003 00000001 01 01 ffff {DOUBLES}" + "00" * 280: packets.encode_command(
            "fanuc", 3, 1, JOINTS, True
        ),
    }
    for expected, packet in examples.items():
        assert packet == bytes.fromhex(expected)


def test_status_is_decoded_at_fanuc_header_offsets():
    packet = bytearray(bytes.fromhex("000000ca 00000003 00000107 09 06 00 00").ljust(388, b"\0"))
    packet[20:24] = bytes.fromhex("44098000")
    packet[56:80] = struct.pack(">6f", *JOINTS)
    status = packets.decode_status("fanuc", bytes(packet))
    assert (status.sequence, status.pose[0], status.joints.tolist()) == (263, 550, JOINTS.tolist())
    assert (status.status_bits, status.robot_bits) == (
        packets.STATUS_ACCEPTING | packets.STATUS_MOVING,
        packets.ROBOT_PENDANT_ENABLED | packets.ROBOT_ESTOP_PRESSED,
    )


def test_classic_commands_have_the_layout_of_fanuc_ucl():
    common_fields = "00000107 00 00 0000 0000 01 00 0000 0000 0000 ffff"
    singles = "3fc00000 c1a00000 41f20000 00000000 c2b40000 43340000"
    assert packets.encode_command("classic", 1, 263, JOINTS) == bytes.fromhex(
        f"00000001 00000001 {common_fields} {singles}" + "00" * 12
    )
    assert packets.encode_command("classic", 2, 263, JOINTS) == bytes.fromhex(
        f"00000005 00000002 {common_fields} 00000000 {DOUBLES}" + "00" * 24
    )


class StreamingClient:
    """Streams to a new controller until it is executing its command queue."""

    def __init__(self, dialect):
        self.controller = EmulatedFanucController(WorkcellSimulation("fanuc", 32, 32), dialect)
        self.controller.accepts_commands = True
        self.initial_joints = self.controller.simulation.joint_positions
        self.controller.handle_packet(HEADER_STRUCT.pack(packets.START_PACKET_TYPES[dialect], 1))
        self.stream_path([0] * 12)

    def send_command(self, j1=0.0, sequence_lag=0, version=None, last=False):
        controller = self.controller
        point = to_controller_angles(self.initial_joints + j1 * np.eye(6)[0], controller.dialect == "classic")
        controller.handle_packet(
            packets.encode_command(
                controller.dialect, version or controller.version, controller.sequence - sequence_lag, point, last
            )
        )

    def run_cycles(self, count):
        for _ in range(count):
            self.controller.make_status_packet()
            self.controller.run_cycle()

    def stream_path(self, path):
        for j1 in path:
            self.run_cycles(1)
            self.send_command(j1)


def overflow_queue(client):
    for _ in range(5):
        client.controller.make_status_packet()
        client.send_command()


def send_late_within_queue_depth(client):
    client.run_cycles(6)
    for sequence_lag in reversed(range(6)):
        client.send_command(sequence_lag=sequence_lag)
    client.stream_path([0] * 20)


def end_stream(client):
    client.run_cycles(1)
    client.send_command(last=True)
    client.run_cycles(20)


def restart_away_from_arm(client):
    end_stream(client)
    client.send_command(1.0)


TIMES_S = 0.008 * np.arange(100)


@pytest.mark.parametrize("dialect", ["classic", "fanuc"])
@pytest.mark.parametrize(
    ("scenario", "alarm"),
    [
        (send_late_within_queue_depth, None),
        (end_stream, None),
        (lambda client: client.stream_path(3000 * TIMES_S[:28] ** 3 / 6), None),
        (lambda client: client.run_cycles(8), "MOTN-603"),
        (lambda client: client.send_command(), "MOTN-600"),
        (lambda client: (client.run_cycles(2), client.send_command()), "MOTN-600"),
        (overflow_queue, "MOTN-604"),
        (lambda client: client.send_command(version=9), "MOTN-607"),
        (lambda client: client.stream_path([4] * 9), "MOTN-609"),
        (lambda client: client.stream_path(3000 * TIMES_S**3 / 6), "MOTN-610"),
        (lambda client: client.stream_path(3400 * TIMES_S**3 / 6), "MOTN-611"),
        (restart_away_from_arm, "MOTN-625"),
    ],
)
def test_controller_raises_alarm_for_each_protocol_violation(dialect, scenario, alarm):
    client = StreamingClient(dialect)
    scenario(client)
    assert client.controller.active_alarm == alarm
    if alarm:
        assert (
            not packets.decode_status(dialect, client.controller.make_status_packet()).status_bits
            & packets.STATUS_ACCEPTING
        )
        assert "see the pendant" not in format_alarm(f"{alarm} ST: as the controller words it")


def test_rmi_requires_sequence_order_and_queues_eight_instructions():
    controller = EmulatedFanucController(WorkcellSimulation("fanuc", 32, 32), "fanuc")
    server = RmiServer(controller)
    call = {"Instruction": "FRC_Call", "ProgramName": "STREAM_MOTN"}
    controller.raise_alarm("SRVO-004")
    assert server.handle_request({"Command": "FRC_Initialize"})["ErrorID"] == ERROR_SERVO_OFF
    assert [server.handle_request({"Command": name})["ErrorID"] for name in ("FRC_Reset", "FRC_Initialize")] == [0, 0]
    assert server.handle_request(call | {"SequenceID": 2})["ErrorID"] == ERROR_INVALID_SEQUENCE
    replies = [server.handle_request(call | {"SequenceID": number}) for number in range(1, 10)]
    assert [reply and reply["ErrorID"] for reply in replies] == [None] * 8 + [ERROR_QUEUE_FULL]
