"""Stream Motion's datagrams. They are big-endian, and begin with a type and a version."""

import struct
from dataclasses import dataclass
from typing import Literal

import numpy as np

Dialect = Literal["classic", "fanuc"]

CYCLE_PERIOD_S = 0.008
COMMAND_QUEUE_CAPACITY = 10  # commands that a controller holds
PROTOCOL_VERSIONS: dict[Dialect, int] = {"classic": 2, "fanuc": 3}  # the highest supported
START_PACKET_TYPES: dict[Dialect, int] = {"classic": 0, "fanuc": 200}
STATUS_PACKET_TYPES: dict[Dialect, int] = {"classic": 0, "fanuc": 202}
TYPE_COMMAND_FLOAT32 = 1
TYPE_STOP = 2
TYPE_LIMITS = 3
TYPE_COMMAND_FLOAT64 = 5
TYPE_VERSION = 6
TYPE_GET_CAPABILITY = 7
TYPE_SET_CAPABILITY = 8
TYPE_COMMAND = 201
TYPE_IO_MAP = 203
# Flags of `StatusPacket.status_bits`.
STATUS_ACCEPTING = 1
STATUS_RECEIVED = 2
STATUS_READY = 4
STATUS_MOVING = 8
# Flags of `StatusPacket.robot_bits`, in the `fanuc` dialect only.
ROBOT_IN_ERROR = 1
ROBOT_PENDANT_ENABLED = 2
ROBOT_ESTOP_PRESSED = 4
JOINT_STYLE = 0xFFFF

HEADER_STRUCT = struct.Struct(">II")
LIMITS_REQUEST_STRUCT = struct.Struct(">IIII")  # axis from 1, and 0 for speed, 1 for acceleration or 2 for jerk
# The request's fields, a tool speed, an interval, and 20 unloaded and 20 loaded limits by tool speed.
LIMITS_REPLY_STRUCT = struct.Struct(">6I40f")
# After the header: 1, the period in ms, the start queue depth, the version and a Cartesian flag.
CAPABILITY_STRUCT = struct.Struct(">7I")
# Each of its entries has a role, a kind of port, a first port and a count.
EMPTY_IO_MAP_PACKET = HEADER_STRUCT.pack(TYPE_IO_MAP, PROTOCOL_VERSIONS["fanuc"]) + struct.pack(">4I", 0, 0, 1, 0) * 32
IO_MAP_REPLY_STRUCT = struct.Struct(">III")  # a type and no version, the result, the load
# A sequence number, the status bits and a time stamp; then nine each of pose, joints and currents.
STATUS_STRUCTS = {"classic": struct.Struct(">IIIBB6xI27f"), "fanuc": struct.Struct(">IIIBB2xI27f260x")}
# A sequence number, whether it is the last, 1 for joints or for motion, padding, and nine positions. I/O is left zero.
COMMAND_STRUCTS = {
    TYPE_COMMAND_FLOAT32: struct.Struct(">IIIB5xB7xH9f"),
    TYPE_COMMAND_FLOAT64: struct.Struct(">IIIB5xB7xH4x9d"),
    TYPE_COMMAND: struct.Struct(">IIIBBH9d256x"),
}


@dataclass(frozen=True)
class StatusPacket:
    """The controller's state in one cycle. `pose` [6] is xyzwpr, in mm and degrees."""

    sequence: int
    status_bits: int
    robot_bits: int
    pose: np.ndarray
    joints: np.ndarray  # in degrees, in the controller's J3 convention


def decode_status(dialect: Dialect, packet: bytes) -> StatusPacket | None:
    """Decode `packet`, or return None if it is not a status packet of `dialect`."""
    if len(packet) != STATUS_STRUCTS[dialect].size:
        return None
    packet_type, _, sequence, status_bits, robot_bits, _, *values = STATUS_STRUCTS[dialect].unpack(packet)
    if packet_type != STATUS_PACKET_TYPES[dialect]:
        return None
    return StatusPacket(
        sequence=sequence,
        status_bits=status_bits,
        robot_bits=robot_bits * (dialect == "fanuc"),
        pose=np.array(values[:6]),
        joints=np.array(values[9:15]),
    )


def encode_capability(packet_type: int, queue_depth: int = 0) -> bytes:
    """Encode a request to get or set the capabilities. `queue_depth` commands are buffered before motion starts."""
    return CAPABILITY_STRUCT.pack(packet_type, PROTOCOL_VERSIONS["fanuc"], 1, 0, queue_depth, 0, 0)


def encode_command(dialect: Dialect, version: int, sequence: int, joints: np.ndarray, is_last: bool = False) -> bytes:
    """Encode `joints` [6], in degrees, as the reply to the status `sequence`. `is_last` ends the stream."""
    packet_type = TYPE_COMMAND if dialect == "fanuc" else TYPE_COMMAND_FLOAT64 if version >= 2 else TYPE_COMMAND_FLOAT32
    return COMMAND_STRUCTS[packet_type].pack(
        packet_type, version, sequence, is_last, 1, JOINT_STYLE, *joints.tolist(), 0, 0, 0
    )
