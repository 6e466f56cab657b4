"""Parses a LeRobot dataset's `meta/` directory: info.json, the tasks and the episode list."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from etude.datasets.git_lfs import reject_lfs_pointer
from etude.datasets.parquet_io import open_table
from etude_core.errors import EtudeError

SUPPORTED_VERSIONS = ("v2.0", "v2.1", "v3.0")


def _flatten_names(names: Any) -> list[str]:
    """Flatten a nested list, a mapping from name to index, or a mapping from group to names."""
    if isinstance(names, dict):
        if all(isinstance(index, int) for index in names.values()):
            return sorted(names, key=names.__getitem__) if sorted(names.values()) == list(range(len(names))) else []
        pairs = [(group, name) for group, members in names.items() for name in _flatten_names(members)]
        is_unique = len({name for _, name in pairs}) == len(pairs)
        return [name if is_unique else f"{group}_{name}" for group, name in pairs]
    if isinstance(names, list):
        return [name for member in names for name in _flatten_names(member)]
    return [] if names is None else [str(names)]


class DatasetFeature(Struct):
    """An entry of `features` in info.json."""

    dtype: str
    shape: tuple[int, ...] = ()
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None  # the earlier name of `info`

    @property
    def axis_names(self) -> tuple[str, ...] | None:
        """The name of each value, or None unless every value has one."""
        names = _flatten_names(self.names)
        return tuple(names) if [size for size in self.shape if size != 1] in ([len(names)], []) and names else None

    def is_depth_map(self, key: str) -> bool:
        """Return whether the feature `key` is flagged as depth, or has one channel and "depth" in its name."""
        flags = (self.video_info or {}) | (self.info or {})
        is_flagged = any(value for name, value in flags.items() if name.endswith("is_depth_map"))
        has_one_channel = len(self.shape) == 2 or 1 in self.shape
        return is_flagged or (has_one_channel and bool(re.search("depth|disparity", key, re.IGNORECASE)))


class _FormatInfo(Struct):
    codebase_version: str
    storage_format: str | None = None


class DatasetInfo(Struct):
    """info.json, without its totals, which are often wrong."""

    codebase_version: str
    fps: Annotated[float, Meta(ge=0.1, le=1000)]
    features: dict[str, DatasetFeature]
    data_path: str
    video_path: str | None = None
    chunks_size: Annotated[int, Meta(ge=1)] = 1000
    robot_type: str | None = None
    discarded_episode_indices: list[int] | None = None


class _TaskRow(Struct):
    task_index: int
    task: str | None


class _EpisodeRow(Struct):
    episode_index: int
    length: int


def _read_json_values[T](path: Path, value_type: type[T], one_per_line: bool = False) -> list[T]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        documents = text.split("\n") if one_per_line else [text]
        return [msgspec.json.decode(document, type=value_type) for document in documents if document.strip()]
    except FileNotFoundError:
        raise EtudeError(f"{path} is missing, so this is not a complete LeRobot dataset.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        reject_lfs_pointer(path)
        raise EtudeError(f"{path} cannot be read: {error}.") from error


def read_info(root: Path) -> DatasetInfo:
    """Read the info.json of the dataset `root`. Raise `EtudeError` for an unsupported version or storage format."""
    path = root / "meta" / "info.json"
    format_info = next(iter(_read_json_values(path, _FormatInfo)), _FormatInfo("none"))
    if (version := format_info.codebase_version) not in SUPPORTED_VERSIONS:
        raise EtudeError(f"{path} has version {version}, and Etude reads {', '.join(SUPPORTED_VERSIONS)}.")
    if "lance" in (format_info.storage_format or "").lower() or (root / "frames.lance").exists():
        raise EtudeError(f"{root} is stored in the Lance format, and Etude reads only Parquet tables and video files.")
    return _read_json_values(path, DatasetInfo)[0]


def read_tasks(root: Path, version: str) -> dict[int, str]:
    """Return the sentences by task index, or an empty mapping if the dataset has no task file."""
    table_path = root / "meta" / "tasks.parquet"
    json_path = root / "meta" / "tasks.jsonl"
    if json_path.exists() and not (version == "v3.0" and table_path.exists()):
        return {row.task_index: row.task or "" for row in _read_json_values(json_path, _TaskRow, one_per_line=True)}
    if not table_path.exists():
        return {}
    with open_table(table_path) as table:
        columns = table.read().to_pydict()
    # The sentences are a pandas index, which earlier writers left unnamed.
    sentences = columns.get("task") or columns.get("__index_level_0__", [])
    return {index: str(text or "") for index, text in zip(columns.get("task_index", []), sentences, strict=False)}


def _iter_episode_rows(root: Path, version: str) -> Iterator[dict[str, Any]]:
    json_path = root / "meta" / "episodes.jsonl"
    table_paths = sorted(root.glob("meta/episodes/**/[!.]*.parquet"))
    if version != "v3.0" or (json_path.exists() and not table_paths):
        yield from _read_json_values(json_path, dict[str, Any], one_per_line=True)
        return
    if not table_paths:
        raise EtudeError(f"{root} has no table in meta/episodes; its recording may not have been finalized.")
    for path in table_paths:
        with open_table(path) as table:
            columns = [name for name in table.schema_arrow.names if not name.startswith("stats/")]
            for rows in table.iter_batches(256, columns=columns):
                yield from rows.to_pylist()


def read_episode_list(root: Path, version: str) -> list[dict[str, Any]]:
    """Return each episode's metadata without its nulls. Each has a unique `episode_index` and a `length`."""
    rows: dict[int, dict[str, Any]] = {}
    for row in _iter_episode_rows(root, version):
        try:
            validated = msgspec.convert(row, _EpisodeRow, strict=False)
        except msgspec.ValidationError as error:
            raise EtudeError(f"{root}: the list of episodes cannot be read: {error}.") from error
        fields = {key: value for key, value in row.items() if value is not None} | msgspec.structs.asdict(validated)
        if rows.setdefault(validated.episode_index, fields) != fields:
            raise EtudeError(f"{root} lists episode {validated.episode_index} twice, with different metadata.")
    return list(rows.values())
