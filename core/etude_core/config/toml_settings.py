"""Reads a TOML file that users edit into typed Structs, with errors that name the key and its allowed values."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec import Struct

from etude_core.errors import EtudeError
from etude_core.storage.atomic_io import check_format_version

_PLAIN_TYPE_DESCRIPTIONS = {bool: "true or false", str: "text in quotes"}


class ConfigError(Exception):
    """An invalid key or value. The caller adds the name of the file or the flag."""


def read_toml(path: Path, format_version: int) -> dict[str, Any]:
    """Parse `path`. Reject a `format` above `format_version` first, since a later format may have other keys."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise EtudeError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise EtudeError(f"{path}: {error}.") from error
    if isinstance(version := table.get("format"), int):
        check_format_version(path, version, format_version)
    return table


def _normalize_table(value: object, key: str, allowed_names: tuple[str, ...] | None) -> dict[str, Any]:
    """Return the table `value` with lowercase keys. With `allowed_names` of None, any identifier is accepted."""
    if not isinstance(value, dict):
        raise ConfigError(f"{key} must be a table, [{key}]")
    table: dict[str, Any] = {}
    for raw_name, entry in value.items():
        name = raw_name.lower()
        entry_key = f"{key}.{name}".lstrip(".")
        earlier = table.get(name, {})
        is_mergeable = isinstance(earlier, dict) and isinstance(entry, dict) and earlier.keys().isdisjoint(entry)
        if name in table and not is_mergeable:
            raise ConfigError(f"{entry_key} is given twice")
        table[name] = earlier | entry if earlier else entry
        if allowed_names is None and not re.fullmatch(r"[a-z][a-z0-9_]{0,31}", name):
            raise ConfigError(f"{entry_key} must be named with letters, digits and _ only")
        if allowed_names is not None and name not in allowed_names:
            hint = "".join(f" (nearest: {match})" for match in difflib.get_close_matches(name, allowed_names, 1))
            raise ConfigError(f"{entry_key} is not a known key; allowed there: {', '.join(allowed_names)}{hint}")
    return table


def _describe_allowed_values(value_type: Any) -> str:
    if get_origin(value_type) is Literal:
        return "one of " + ", ".join(get_args(value_type))
    if value_type in _PLAIN_TYPE_DESCRIPTIONS:
        return _PLAIN_TYPE_DESCRIPTIONS[value_type]
    base_type, meta = get_args(value_type)[:2]
    noun = "a whole number" if base_type is int else "a number"
    if meta.multiple_of:
        noun = f"a multiple of {meta.multiple_of}"
    return meta.description or f"{noun} from {meta.ge} to {meta.le}"


def convert_settings(value: object, value_type: Any, key: str = "", base: Any = None) -> Any:
    """Convert the TOML `value` at the dotted `key` to `value_type`. Keys and choices may have any letter case.

    A key that `value` omits keeps its value in `base`, or else has its default.
    """
    if isinstance(value_type, type) and issubclass(value_type, Struct):
        fields = {field.encode_name: field for field in msgspec.structs.fields(value_type)}
        table = _normalize_table(value, key, tuple(fields))
        values = msgspec.structs.asdict(base) if base else {}
        for name, field in fields.items():
            entry_key = f"{key}.{name}".lstrip(".")
            if name in table:
                values[field.name] = convert_settings(table[name], field.type, entry_key, values.get(field.name))
            elif field.required and not base:
                raise ConfigError(f"{entry_key} is missing")
        return value_type(**values)
    if get_origin(value_type) is dict:
        name_type, entry_type = get_args(value_type)
        table = _normalize_table(value, key, get_args(name_type) or None)
        return (base or {}) | {name: convert_settings(table[name], entry_type, f"{key}.{name}") for name in table}
    is_choice = get_origin(value_type) is Literal and isinstance(value, str)
    try:
        return msgspec.convert(str(value).lower() if is_choice else value, value_type)
    except msgspec.ValidationError:
        raise ConfigError(f"{key} is {value!r}; allowed: {_describe_allowed_values(value_type)}") from None


def require_distinct_devices(devices: dict[str, str]) -> None:
    """Raise `ConfigError` if two of `devices`, given by key, are equal. Empty ones and placeholders are ignored."""
    keys_by_device: dict[str, str] = {}
    for key, device in devices.items():
        if device and not device.endswith("/unknown") and keys_by_device.setdefault(device, key) != key:
            raise ConfigError(f"{keys_by_device[device]} and {key} are both {device!r}; each needs its own device")
