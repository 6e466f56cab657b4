"""The messages of openpi's websocket protocol: msgpack, with arrays as maps whose keys are bytes."""

from typing import Any

import msgspec
import numpy as np

from etude_core.errors import EtudeError

MAX_MESSAGE_BYTES = 64 * 2**20
# An environment variable, so that neither the workspace nor the process list exposes the key.
API_KEY_ENV_VAR = "OPENPI_API_KEY"
STATE_KEY = "observation/state"
PROMPT_KEY = "prompt"


def get_camera_key(camera_name: str) -> str:
    """Return the observation key of a camera's image."""
    return f"observation/{camera_name}"


def _encode_array(array: np.ndarray) -> dict[bytes, object]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def encode_message(fields: dict[str, Any]) -> bytes:
    """Encode `fields`, which may contain arrays, as msgpack."""
    return msgspec.msgpack.encode(fields, enc_hook=_encode_array)


def decode_message(message: bytes | str) -> dict[Any, Any]:
    """Decode a msgpack map. Arrays stay encoded until `extract_array` reads them."""
    if isinstance(message, str):
        raise EtudeError("the message is text, not msgpack")
    try:
        return msgspec.msgpack.decode(message, type=dict)
    except (msgspec.DecodeError, TypeError, RecursionError) as error:
        raise EtudeError(f"the message is not a msgpack map ({error})") from error


def extract_array(fields: dict[Any, Any], key: str) -> np.ndarray:
    """Return `fields[key]`, an encoded array or nested lists, as an array. Raise `EtudeError` unless it is finite."""
    if key not in fields:
        raise EtudeError(f"the message has no {key}, only {', '.join(map(str, fields))[:200]}")
    try:
        value = fields[key]
        if isinstance(value, dict):
            value = np.frombuffer(value[b"data"], np.dtype(value[b"dtype"])).reshape(value[b"shape"])
        if (array := np.asarray(value)).dtype.kind in "iuf" and np.isfinite(array).all():
            return array
    except KeyError, TypeError, ValueError:
        pass
    raise EtudeError(f"{key} is not an array of finite numbers")
