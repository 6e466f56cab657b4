"""Encodes a message as ZeroMQ frames: the protocol name, a request ID, msgpack, then one frame per array."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import numpy as np

from etude_core.errors import EtudeError
from etude_core.transport.messages import PROTOCOL, Message

NO_REPLY_ID = 0  # the request ID of a message that expects no reply

_ArrayReference = tuple[int, Literal["uint8", "float16", "float32", "float64"], tuple[int, ...]]


def read_request_id(frames: Sequence[memoryview]) -> int:
    """Return the request ID. It is readable even if the message is malformed, so that an error reply can be sent."""
    return int.from_bytes(frames[1][:8]) if len(frames) > 1 else NO_REPLY_ID


class Codec:
    """Encodes and decodes messages.

    It is not thread-safe, so each socket has its own. Arrays are not copied: never modify one that was sent.
    """

    def __init__(self) -> None:
        self._arrays: list[Any] = []
        self._encoder = msgspec.msgpack.Encoder(enc_hook=self._extract_array)
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message, dec_hook=self._restore_array)

    def _extract_array(self, array: np.ndarray) -> tuple[int, str, tuple[int, ...]]:
        self._arrays.append(np.ascontiguousarray(array))
        return len(self._arrays) - 1, array.dtype.name, array.shape

    def _restore_array(self, array_type: type, reference: object) -> np.ndarray:
        index, dtype, shape = msgspec.convert(reference, _ArrayReference)
        return np.frombuffer(self._arrays[index], dtype).reshape(shape)

    def encode(self, request_id: int, message: Message) -> list[Any]:
        """Return the frames of `message`."""
        self._arrays = []
        return [PROTOCOL, request_id.to_bytes(8), self._encoder.encode(message), *self._arrays]

    def decode(self, frames: Sequence[memoryview]) -> Message:
        """Return the message in `frames`. Raise `EtudeError` if it is malformed or of another protocol version."""
        if frames[0] != PROTOCOL:
            raise EtudeError(f"The peer speaks {bytes(frames[0][:20])!r}, not {PROTOCOL!r}; run one version of Etude.")
        self._arrays = list(frames[3:])
        try:
            return self._decoder.decode(frames[2])
        except (ValueError, IndexError) as error:
            raise EtudeError(f"Malformed message: {error}") from error
