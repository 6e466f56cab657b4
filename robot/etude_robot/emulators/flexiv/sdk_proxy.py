"""Replaces flexivrdk in the driver, and forwards each call unchanged to `etude emulate flexiv`."""

import enum
import socket
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from etude_core.errors import EtudeError

MAX_PACKET_BYTES = 16384
CALL_TIMEOUT_S = 2.0
EXCEPTION_TYPES = {error.__name__: error for error in (AttributeError, RuntimeError, TypeError, ValueError)}

Mode = enum.Enum(
    "Mode", "IDLE NRT_JOINT_IMPEDANCE NRT_JOINT_POSITION NRT_PRIMITIVE_EXECUTION NRT_CARTESIAN_MOTION_FORCE"
)
OperationalStatus = enum.Enum(
    "OperationalStatus", "READY ESTOP_NOT_RELEASED NOT_ENABLED RELEASING_BRAKE MINOR_FAULT IN_MANUAL_MODE"
)
ENUM_TYPES: dict[str, type[enum.Enum]] = {"Mode": Mode, "OperationalStatus": OperationalStatus}


class SdkValue(msgspec.Struct, frozen=True):
    """The serialized form of a value of one of the SDK's own types."""

    sdk_type: str
    member: str = ""  # of an enum
    fields: dict[str, Any] = {}


class SdkCall(msgspec.Struct, frozen=True):
    owner: str
    method: str
    arguments: list[Any]
    keywords: dict[str, Any]


def encode_sdk_value(value: object) -> object:
    if isinstance(value, enum.Enum):
        return SdkValue(type(value).__name__, value.name)
    return SdkValue(value.owner) if isinstance(value, _RemoteObject) else value


def decode_sdk_value(value: Any) -> Any:
    if not (isinstance(value, dict) and "sdk_type" in value):
        return value
    return ENUM_TYPES[value["sdk_type"]][value["member"]] if value["member"] else SimpleNamespace(**value["fields"])


class _RemoteObject:
    def __init__(self, sdk: SdkProxy, owner: str, *arguments: object) -> None:
        self._sdk = sdk
        self.owner = owner
        sdk.call_method(owner, "__init__", *arguments)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments, **keywords: self._sdk.call_method(self.owner, method, *arguments, **keywords)


class SdkProxy:
    Mode = Mode

    def __init__(self, path: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(CALL_TIMEOUT_S)
        try:
            self._socket.connect(str(path.resolve()))
            self.__version__ = self._socket.recv(MAX_PACKET_BYTES).decode()
        except OSError:
            self._socket.close()
            raise EtudeError(f"No emulator is at {path}; start `etude emulate flexiv`.") from None

    def Robot(self, *arguments: object) -> Any:
        return _RemoteObject(self, "Robot", *arguments)

    def Gripper(self, *arguments: object) -> Any:
        return _RemoteObject(self, "Gripper", *arguments)

    def call_method(self, owner: str, method: str, /, *arguments: object, **keywords: object) -> Any:
        """Call `method` of the emulated object `owner`, and return its result or raise its exception."""
        try:
            self._socket.send(
                msgspec.msgpack.encode(SdkCall(owner, method, list(map(encode_sdk_value, arguments)), keywords))
            )
            error, value = msgspec.msgpack.decode(self._socket.recv(MAX_PACKET_BYTES))
        except OSError, msgspec.DecodeError:
            self._socket.close()  # a late reply would be mistaken for the next call's
            if method == "connected":
                return False
            raise RuntimeError("Failed to deliver the request") from None
        if error:
            raise EXCEPTION_TYPES[error](value)
        return decode_sdk_value(value)
