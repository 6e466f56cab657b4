"""The workspace: the relocatable directory that holds a user's episodes, models and runs."""

import fcntl
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from etude_core.errors import DamagedFileError, EtudeError, emit_warning
from etude_core.plugins.process import PluginSpec
from etude_core.schema.encoder_spec import EncoderSpec
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.storage.atomic_io import read_json, write_json
from etude_core.storage.calibration_store import CalibrationStore
from etude_core.storage.episode_store import NO_RIG_SERIES, OTHER_ROBOTS_SERIES, EpisodeStore
from etude_core.storage.safetensors_io import load_metadata

FORMAT_VERSION = 1
_VERSION_STEM_PATTERN = re.compile(r"[0-9]{6}|[1-9][0-9]{6,}")


class _Manifest(Struct):
    encoder: EncoderSpec


@dataclass(frozen=True)
class Workspace:
    """The paths and stores under the directory `root`."""

    root: Path

    @property
    def episodes(self) -> EpisodeStore:
        """The store of recorded and imported episodes."""
        return EpisodeStore(self.root / "episodes")

    @property
    def trash(self) -> EpisodeStore:
        """The store of deleted episodes, and of the originals of trimmed ones."""
        return EpisodeStore(self.root / "trash")

    @property
    def cache_directory(self) -> Path:
        """The directory of derived data, which is safe to delete."""
        return self.root / "cache"

    @property
    def log_directory(self) -> Path:
        """The directory of the services' logs."""
        return self.root / "logs"

    @property
    def rig_config_path(self) -> Path:
        """The path of `rig.toml`, which may not exist."""
        return self.root / "rig.toml"

    @property
    def calibration_store(self) -> CalibrationStore:
        """The store of the rig's calibration results."""
        return CalibrationStore(self.root / "calibration")

    def is_own_robot_episode(self, episode: EpisodeSummary) -> bool:
        """Return whether `episode` shows this workspace's robot. Other episodes train only the reward.

        Episodes that were imported before the workspace had a rig count as another robot's once it has one.
        """
        series = episode.start.series
        return series != OTHER_ROBOTS_SERIES and not (series == NO_RIG_SERIES and self.rig_config_path.exists())

    def list_demonstrations(self, skip_damaged: bool = True) -> list[EpisodeSummary]:
        """Return the summaries of the successful demonstrations, of any robot.

        `skip_damaged` reads each one's journal and videos, which is too slow while the robot needs a heartbeat.
        """
        summaries = [
            summary
            for summary in self.episodes.list_summaries()
            if (summary.start.purpose, summary.outcome) == ("demonstration", "success")
        ]
        return self.episodes.select_intact(summaries) if skip_damaged else summaries

    def resolve_path(self, raw_path: str) -> Path:
        """Resolve a path from `rig.toml`, which is relative to the workspace."""
        return self.root / Path(raw_path).expanduser()

    def get_progress_path(self, episode: str) -> Path:
        """Return the path of the JSON list of `episode`'s latest progress scores."""
        return self.cache_directory / "progress" / f"{episode}.json"

    def get_version_path(self, run: str, version: int) -> Path:
        """Return the path of policy `version` of `run`."""
        return self.get_run_directory(run) / "versions" / f"{version:06}.safetensors"

    def list_versions(self, run: str) -> list[int]:
        """Return the numbers of the version files of `run` in ascending order. Other files are ignored."""
        paths = self.get_version_path(run, 0).parent.glob("*.safetensors")
        return sorted(int(path.stem) for path in paths if _VERSION_STEM_PATTERN.fullmatch(path.stem))

    def get_checkpoint_path(self, run: str) -> Path:
        """Return the path of the learner's checkpoint of `run`."""
        return self.get_run_directory(run) / "checkpoint.safetensors"

    def get_model_path(self, name: str) -> Path:
        """Return the path of the model `name`."""
        return self.root / "models" / f"{name}.safetensors"

    def get_value_model_path(self, reward: str) -> Path:
        """Return the path of the reachability value that belongs to the reward model `reward`."""
        return self.get_model_path(f"{reward}.value")

    def get_arm_segmenter_path(self, reward: str) -> Path:
        """Return the path of the arm segmenter that belongs to the reward model `reward`."""
        return self.get_model_path(f"{reward}.arm")

    def get_reward_plugin(self, model: str) -> PluginSpec | None:
        """Return the plugin that scores episodes in place of the reward model `model`, if any."""
        path = self.get_model_path(model).with_suffix(".json")
        return (
            read_json(path, PluginSpec, FORMAT_VERSION, "run `etude train --reward` again") if path.exists() else None
        )

    def set_reward_plugin(self, model: str, plugin: PluginSpec) -> None:
        """Register `plugin` under the reward model name `model`."""
        write_json(self.get_model_path(model).with_suffix(".json"), plugin, FORMAT_VERSION)

    def get_run_directory(self, name: str) -> Path:
        """Return the directory of the online training run `name`."""
        return self.root / "runs" / name

    @property
    def _manifest_path(self) -> Path:
        return self.root / "workspace.json"

    def get_encoder_spec(self, default: EncoderSpec | None = None) -> EncoderSpec:
        """Return the pinned encoder spec, or `default` if none is pinned yet."""
        remedy = "restore it, or delete any damaged one and run `etude train`"
        try:
            return read_json(self._manifest_path, _Manifest, FORMAT_VERSION, remedy).encoder
        except DamagedFileError:
            if spec := self._find_model_encoder_spec():
                emit_warning(f"{self._manifest_path} is missing or damaged, so the encoder of the models is used.")
                return spec
            if default and not self._manifest_path.exists():
                return default
            raise

    def _find_model_encoder_spec(self) -> EncoderSpec | None:
        """Return the encoder that a stored model was trained on, or None if no model names one."""
        for path in sorted(self.root.glob("models/[!.]*.safetensors")):
            with suppress(EtudeError, OSError):
                return load_metadata(path, _Manifest).encoder
        return None

    def pin_encoder_spec(self, default: EncoderSpec) -> EncoderSpec:
        """Pin `default` unless an encoder is already pinned, and return the pinned spec.

        A workspace keeps its first encoder on every machine, since its models depend on that encoder's features.
        """
        with suppress(DamagedFileError):
            return read_json(self._manifest_path, _Manifest, FORMAT_VERSION).encoder
        spec = self.get_encoder_spec(default)
        write_json(self._manifest_path, _Manifest(spec), FORMAT_VERSION)
        return spec

    @contextmanager
    def acquire_lock(self) -> Iterator[int]:
        """Lock the workspace and yield the lock's file descriptor.

        The lock is held for as long as any process that inherits the descriptor is alive.
        """
        self.root.mkdir(parents=True, exist_ok=True)
        with (self.root / ".lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise EtudeError(
                    f"The workspace {self.root} is in use; stop the other etude command, or pass another --workspace."
                ) from None
            yield lock.fileno()
