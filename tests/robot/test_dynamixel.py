"""The emulated servos against ROBOTIS's unmodified SDK, and Etude's bus driver against the emulated servos."""

import contextlib
import select
import threading
import time

import dynamixel_sdk as sdk
import numpy as np
import pytest

from etude_robot.drivers.dynamixel import registers as reg
from etude_robot.drivers.dynamixel.bus import BusTimeoutError, DynamixelBus
from etude_robot.drivers.koch.calibration import SERVO_IDS
from etude_robot.emulators.koch.dynamixel_bus import EmulatedBus, compute_crc
from etude_robot.emulators.koch.initial_state import make_servos

PACKET_HANDLER = sdk.PacketHandler(2.0)


@pytest.fixture
def emulated_bus(tmp_path):
    emulated_bus = EmulatedBus(tmp_path / "port", make_servos("left_follower"))
    stop_requested = threading.Event()

    def serve_packets():
        while not stop_requested.is_set():
            if select.select([emulated_bus.master_fd], [], [], 0.0005)[0]:
                emulated_bus.receive_packets(emulated_bus.master_fd)
            emulated_bus.send_due_replies()

    thread = threading.Thread(target=serve_packets)
    thread.start()
    yield emulated_bus
    stop_requested.set()
    thread.join()
    emulated_bus.disconnect_port()


@pytest.fixture
def port(emulated_bus):
    port = sdk.PortHandler(str(emulated_bus.symlink_path))
    # The SDK's busy wait starves the emulated bus's thread.
    port.setPacketTimeout = lambda length: port.setPacketTimeoutMillis(300)
    port.openPort()
    yield port
    port.closePort()


def test_crc_matches_the_manuals_ping_example():
    assert compute_crc(bytes.fromhex("fffffd0001030001")).to_bytes(2, "little") == bytes.fromhex("194e")


@pytest.mark.parametrize("fast", [False, True])
def test_robotis_sdk_reads_positions(emulated_bus, port, fast):
    group = sdk.GroupSyncRead(port, PACKET_HANDLER, 132, 4)
    for servo in SERVO_IDS:
        group.addParam(servo)
    assert (group.fastSyncRead() if fast else group.txRxPacket()) == sdk.COMM_SUCCESS
    assert [group.getData(servo, 132, 4) for servo in SERVO_IDS] == [
        servo[reg.PRESENT_POSITION] % 2**32 for servo in emulated_bus.servos
    ]
    assert PACKET_HANDLER.ping(port, 3) == (reg.XL330_M288, sdk.COMM_SUCCESS, 0)


def test_torque_locks_eeprom_and_homing_offset_shifts_position(port):
    initial_position, offset = (PACKET_HANDLER.read4ByteTxRx(port, 1, address)[0] for address in (132, 20))
    PACKET_HANDLER.write1ByteTxRx(port, 1, 64, 1)
    assert PACKET_HANDLER.write4ByteTxRx(port, 1, 20, offset + 7) == (sdk.COMM_SUCCESS, 7)
    PACKET_HANDLER.write1ByteTxRx(port, 1, 64, 0)
    assert PACKET_HANDLER.write4ByteTxRx(port, 1, 20, offset + 7) == (sdk.COMM_SUCCESS, 0)
    assert PACKET_HANDLER.read4ByteTxRx(port, 1, 132)[0] == initial_position + 7


def test_expired_watchdog_rejects_goals_until_cleared(emulated_bus, port):
    for address, value in ((11, 4), (98, 1), (64, 1)):
        PACKET_HANDLER.write1ByteTxRx(port, 1, address, value)
    emulated_bus.servos[0].advance_setpoint(time.monotonic() + 0.03, 0.005)
    assert PACKET_HANDLER.read1ByteTxRx(port, 1, 98)[0] == 255
    assert PACKET_HANDLER.write4ByteTxRx(port, 1, 116, 100)[1] == 4
    PACKET_HANDLER.write1ByteTxRx(port, 1, 98, 0)
    assert PACKET_HANDLER.write4ByteTxRx(port, 1, 116, 100)[1] == 0


@pytest.mark.e2e
def test_replies_need_matching_baud_rate_and_take_transmission_time(emulated_bus):
    for servo in emulated_bus.servos:
        servo[reg.BAUD_RATE] = 0
    with contextlib.closing(DynamixelBus(emulated_bus.symlink_path)) as bus:
        assert not bus.ping(1)
    with contextlib.closing(DynamixelBus(emulated_bus.symlink_path, 9600)) as bus:
        start_time = time.monotonic()
        bus.read(SERVO_IDS, reg.PRESENT_POSITION)
    assert time.monotonic() - start_time > 110 * 10 / 9600


@pytest.mark.e2e
@pytest.mark.parametrize("fast", [False, True])
def test_driver_handles_signs_byte_stuffing_and_alerts_under_packet_loss(emulated_bus, fast):
    emulated_bus.packet_loss_probability = 0.02
    goals = dict(zip(SERVO_IDS, [-1, -131073, 0x0FFFFF, -3, 0, 4096], strict=True))  # the second is FF FF FD FF
    with contextlib.closing(DynamixelBus(emulated_bus.symlink_path)) as bus:
        bus.supports_fast_sync_read = fast
        bus.write(reg.OPERATING_MODE, dict.fromkeys(SERVO_IDS, 4))
        bus.write(reg.GOAL_POSITION, goals)
        assert [servo[reg.GOAL_POSITION] for servo in emulated_bus.servos] == list(goals.values())
        assert not bus.has_hardware_alert
        emulated_bus.servos[4].shut_down(32)
        assert np.all([bus.read(SERVO_IDS, reg.HARDWARE_ERROR_STATUS) == [[0, 0, 0, 0, 32, 0]] for _ in range(50)])
        assert bus.has_hardware_alert
        emulated_bus.servos[2].is_powered_off = True
        with pytest.raises(BusTimeoutError):
            bus.read(SERVO_IDS, reg.PRESENT_POSITION)
