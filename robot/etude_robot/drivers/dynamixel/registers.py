"""The control table that the XL330 and XL430 share, from ROBOTIS's e-manual."""

from typing import NamedTuple


class Register(NamedTuple):
    """An entry of the control table: its address, and its size in bytes."""

    address: int
    size: int
    signed: bool = False

    def pack(self, value: int) -> bytes:
        """Encode `value` in little-endian byte order."""
        return value.to_bytes(self.size, "little", signed=self.signed)

    def unpack(self, data: bytes | bytearray, first_address: int = 0) -> int:
        """Decode this register's value from `data`, a block that starts at `first_address`."""
        start = self.address - first_address
        return int.from_bytes(data[start : start + self.size], "little", signed=self.signed)


MODEL_NUMBER = Register(0, 2)
FIRMWARE_VERSION = Register(6, 1)
ID = Register(7, 1)
BAUD_RATE = Register(8, 1)
RETURN_DELAY_TIME = Register(9, 1)  # 2 us
DRIVE_MODE = Register(10, 1)
OPERATING_MODE = Register(11, 1)
HOMING_OFFSET = Register(20, 4, True)
CURRENT_LIMIT = Register(38, 2)  # mA
MAX_POSITION_LIMIT = Register(48, 4)
MIN_POSITION_LIMIT = Register(52, 4)
TORQUE_ENABLE = Register(64, 1)  # every address below is EEPROM, which is locked while this is 1
HARDWARE_ERROR_STATUS = Register(70, 1)
D_GAIN = Register(80, 2)
I_GAIN = Register(82, 2)
P_GAIN = Register(84, 2)
BUS_WATCHDOG = Register(98, 1, True)  # 20 ms; -1 once it has tripped
GOAL_CURRENT = Register(102, 2, True)  # mA
PROFILE_VELOCITY = Register(112, 4)
GOAL_POSITION = Register(116, 4, True)
PRESENT_POSITION = Register(132, 4, True)
PRESENT_INPUT_VOLTAGE = Register(144, 2)  # 0.1 V
PRESENT_TEMPERATURE = Register(146, 1)  # degrees C

COUNTS_PER_REVOLUTION = 4096
VELOCITY_UNIT_DEG_S = 0.229 * 6  # of PROFILE_VELOCITY
XL430_W250 = 1060
XL330_M288 = 1200
XL330_M077 = 1190
POSITION_MODE = 3
EXTENDED_POSITION_MODE = 4
CURRENT_BASED_POSITION_MODE = 5
BAUD_RATES = (9600, 57_600, 115_200, 1_000_000, 2_000_000, 3_000_000, 4_000_000)  # indexed by the value of BAUD_RATE
ALERT_BIT = 0x80  # in a reply's error byte: HARDWARE_ERROR_STATUS is nonzero
HARDWARE_ERROR_DESCRIPTIONS = {
    1: "bad voltage",
    4: "overheating",
    8: "an encoder fault",
    16: "an electrical fault",
    32: "overload",
}
