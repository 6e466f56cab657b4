"""The workspace's latest trained models, and the policy versions that practice has made for each task."""

import contextlib
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from etude.cli.instruction_parser import parse_instruction
from etude.training.names import SeriesName
from etude.training.requests import derive_layout_request
from etude_core.errors import DamagedFileError, EtudeError, emit_warning
from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import RobotSpec, compute_chunk_ticks
from etude_core.schema.task_names import match_existing_task
from etude_core.storage.atomic_io import read_json, write_json
from etude_core.storage.safetensors_io import find_tensor_damage, load_metadata
from etude_core.storage.summary_file import read_recorded_summary
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import Pretrain

FORMAT_VERSION = 1  # of latest-reward.json and pinned.json
PRETRAINING_FORMAT_VERSION = 2  # of trained.json and runs/DIGEST.json; version 1 has no config
_RETRAIN_REMEDY = "delete it and run `etude train` with the same options, which reuses the trained models"


class _FormatHeader(Struct):
    format: int


class _PretrainingFile(Struct):
    pretraining: Pretrain


class _PinnedVersionFile(Struct):
    version: int | None


class _CheckpointState(Struct):
    version: int


class _PolicyMetadata(Struct):
    robot: RobotSpec


class _LatestRewardFile(Struct, omit_defaults=True):
    model: str
    updates: int | None = None


def _read_pretraining(path: Path) -> Pretrain | None:
    if not path.exists():
        return None
    version = PRETRAINING_FORMAT_VERSION
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # `read_json` reports these
        if msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_FormatHeader).format == 1:
            version = 1
    return read_json(path, _PretrainingFile, version, _RETRAIN_REMEDY).pretraining


def _get_latest_reward_path(workspace: Workspace) -> Path:
    return workspace.root / "models" / "latest-reward.json"


def _get_latest_pretraining_path(workspace: Workspace) -> Path:
    return workspace.root / "models" / "trained.json"


def _get_task_pretraining_path(workspace: Workspace, instruction: Instruction) -> Path:
    return workspace.root / "runs" / f"{instruction.task_digest}.json"


def _get_pinned_version_path(workspace: Workspace, run: str) -> Path:
    return workspace.get_run_directory(run) / "pinned.json"


def read_pinned_version(workspace: Workspace, run: str) -> int | None:
    """Return the version at which the learning of `run` is frozen, or None."""
    path = _get_pinned_version_path(workspace, run)
    remedy = "run `etude rollback VERSION`, or delete it to use the latest version"
    return read_json(path, _PinnedVersionFile, FORMAT_VERSION, remedy).version if path.exists() else None


def set_latest_reward(workspace: Workspace, model_name: str, update_count: int | None = None) -> None:
    """Record `model_name` as the latest reward. `update_count` is given if `etude train policy` should reuse it."""
    write_json(_get_latest_reward_path(workspace), _LatestRewardFile(model_name, update_count), FORMAT_VERSION)


def get_latest_reward(workspace: Workspace) -> str | None:
    """Return the name of the latest trained reward, or None."""
    path = _get_latest_reward_path(workspace)
    if path.exists():
        return read_json(path, _LatestRewardFile, FORMAT_VERSION, _RETRAIN_REMEDY).model
    # The demo does not record its reward as the latest.
    demo_names = (path.stem for path in workspace.root.glob("models/reward*.safetensors"))
    return min((name for name in demo_names if re.fullmatch(r"[\w-]+", name)), default=None)


def require_latest_reward(workspace: Workspace) -> str:
    """Return the name of the latest trained reward. Raise `EtudeError` if there is none."""
    if model_name := get_latest_reward(workspace):
        return model_name
    raise EtudeError(f"{workspace.root} has no reward model; run `etude train reward`, or pass --workspace.")


def get_latest_reward_update_count(workspace: Workspace) -> int | None:
    """Return the update count of the latest reward if `etude train reward` trained it, or else None."""
    path = _get_latest_reward_path(workspace)
    return read_json(path, _LatestRewardFile, FORMAT_VERSION, _RETRAIN_REMEDY).updates if path.exists() else None


def set_latest_pretraining(workspace: Workspace, pretrain_request: Pretrain) -> None:
    """Record `pretrain_request` as that of the workspace's latest policy."""
    write_json(_get_latest_pretraining_path(workspace), _PretrainingFile(pretrain_request), PRETRAINING_FORMAT_VERSION)


def get_latest_pretraining(workspace: Workspace) -> Pretrain | None:
    """Return the request of the workspace's latest policy, or None."""
    return _read_pretraining(_get_latest_pretraining_path(workspace))


def require_pretraining(workspace: Workspace) -> Pretrain:
    """Return the request of the workspace's latest policy. Raise `EtudeError` if its model does not exist."""
    if (request := get_latest_pretraining(workspace)) and workspace.get_model_path(request.model).exists():
        return request
    raise EtudeError("There is no trained policy; run `etude record`, then `etude train`.")


def resolve_instruction(workspace: Workspace, raw_instruction: str | None) -> Instruction:
    """Parse `raw_instruction` and match it with the existing tasks. None selects this robot's latest episode's."""
    if raw_instruction is not None:
        instruction = parse_instruction(raw_instruction, allow_placeholders=True)
        return match_existing_task(workspace.episodes.list_summaries(), instruction)
    own_episodes = filter(workspace.is_own_robot_episode, workspace.episodes.list_summaries())
    if not (episodes := [episode for episode in own_episodes if episode.start.purpose != "reset"]):
        raise EtudeError('Say what the task is, such as --instruction "put the cube in the bowl".')
    return episodes[-1].start.instruction


def format_versions(versions: list[int]) -> str:
    """Return the ascending `versions` as ranges, such as "0, 7 to 9"."""
    groups = itertools.groupby(enumerate(versions), key=lambda item: item[1] - item[0])
    ranges = [[version for _, version in group] for _, group in groups]
    return ", ".join(f"{first} to {rest[-1]}" if rest else str(first) for first, *rest in ranges)


def _get_demonstration_names(request: Pretrain) -> set[str]:
    return {*request.demonstrations.episodes, *request.demonstrations.other_robot_episodes}


def _includes_task(workspace: Workspace, episode_names: set[str], instruction: Instruction) -> bool:
    return any(
        other.task_digest == instruction.task_digest
        for episode in (*workspace.episodes.list_summaries(), *workspace.trash.scan_episodes().summaries)
        if episode.episode in episode_names
        for other in episode.instructions
    )


def _find_reinstructed_demonstrations(workspace: Workspace, request: Pretrain) -> set[str]:
    names = {episode.episode for episode in workspace.episodes.list_summaries() if episode.is_reinstructed}
    return names & _get_demonstration_names(request)


def _should_keep_pretraining(workspace: Workspace, instruction: Instruction, saved: Pretrain, latest: Pretrain) -> bool:
    """Return whether `latest` differs from the task's `saved` pretraining by other tasks' demonstrations."""
    changed_episodes = _get_demonstration_names(saved) ^ _get_demonstration_names(latest)
    if not changed_episodes and saved.model != latest.model and saved.config == latest.config:
        changed_episodes = _find_reinstructed_demonstrations(workspace, latest)
        recorded = (read_recorded_summary(workspace.episodes.get_directory(name)) for name in changed_episodes)
        if any(one and one.start.instruction.task_digest == instruction.task_digest for one in recorded):
            return False
    return (
        bool(changed_episodes)
        and (saved.base, saved.head) == (latest.base, latest.head)
        and not _includes_task(workspace, changed_episodes, instruction)
        and workspace.get_model_path(saved.model).exists()
    )


def _derive_new_task_request(workspace: Workspace, instruction: Instruction, request: Pretrain) -> Pretrain | None:
    """Return `request` with the layout encoder if it has no keypoints for the task of `instruction`, or else None."""
    if request.config is None or request.config.perception.encoder != "keypoints" or request.base:
        return None
    if _includes_task(workspace, set(request.demonstrations.episodes), instruction):
        return None
    return derive_layout_request(request, request.config)


@dataclass(frozen=True)
class TrainingRun:
    """One task's pretrained policy, which is version 0, and the versions that practice has made from it.

    A practiced task keeps its run when other tasks are trained. Training on new demonstrations of the task itself
    starts a new run, which learns from the same practice episodes.
    """

    workspace: Workspace
    instruction: Instruction
    pretrain_request: Pretrain

    @classmethod
    def load(cls, workspace: Workspace, raw_instruction: str | None, for_practice: bool = False) -> Self:
        """Return the run of `raw_instruction`, or of the latest episode's instruction if it is None.

        Keypoints are learned from a task's demonstrations, so a task with none is practiced with the layout encoder.
        With `for_practice`, that run is returned even if its model does not exist, and the caller must train it.
        Otherwise it is returned only after `save`.
        """
        latest = require_pretraining(workspace)
        instruction = resolve_instruction(workspace, raw_instruction)
        saved = _read_pretraining(_get_task_pretraining_path(workspace, instruction))
        request = saved if saved and _should_keep_pretraining(workspace, instruction, saved, latest) else latest
        if derived := _derive_new_task_request(workspace, instruction, request):
            is_saved = saved and saved.model == derived.model and workspace.get_model_path(saved.model).exists()
            if for_practice or is_saved:
                request = derived
        return cls(workspace, instruction, request)

    def save(self) -> None:
        """Record this run's pretraining as that of its task."""
        path = _get_task_pretraining_path(self.workspace, self.instruction)
        write_json(path, _PretrainingFile(self.pretrain_request), PRETRAINING_FORMAT_VERSION)

    def load_robot_spec(self) -> RobotSpec:
        """Return the robot of the latest demonstration, with the chunk length that the policy was trained for."""
        robot = self._load_demonstrated_robot()
        if (config := self.pretrain_request.config) and config.decision_period_s:
            return replace(robot, chunk_ticks=compute_chunk_ticks(robot.rate_hz, config.decision_period_s))
        return robot

    def _load_demonstrated_robot(self) -> RobotSpec:
        """Return the robot of the latest readable demonstration, or else that of the pretrained policy."""
        for name in reversed(self.pretrain_request.demonstrations.episodes):
            with contextlib.suppress(DamagedFileError):
                return self.workspace.episodes.load(name).header.spec
        return load_metadata(self.workspace.get_model_path(self.pretrain_request.model), _PolicyMetadata).robot

    def require_complete_instruction(self) -> Instruction:
        """Return the instruction. Raise `EtudeError` if it has a placeholder in place of an image."""
        if not all(image.jpeg for image in self.instruction.images):
            raise EtudeError("The braces are empty; put the name of a picture's file between them.")
        return self.instruction

    @property
    def name(self) -> str:
        """The name of the run's directory."""
        return f"{self.instruction.task_digest}-{self.pretrain_request.model}"

    @property
    def series(self) -> str:
        """The series of the task's practice episodes, which all of its runs share."""
        return str(SeriesName("practice", self.instruction.task_digest))

    @property
    def versions(self) -> list[int]:
        """The stored versions in ascending order, starting with 0."""
        return sorted({0, *self.workspace.list_versions(self.name)})

    @property
    def pinned_version(self) -> int | None:
        """The version that is in use while learning is frozen, or None."""
        return read_pinned_version(self.workspace, self.name)

    def pin_version(self, version: int | None) -> None:
        """Freeze learning at `version`, or unfreeze it with None."""
        write_json(_get_pinned_version_path(self.workspace, self.name), _PinnedVersionFile(version), FORMAT_VERSION)

    @property
    def active_version(self) -> int:
        """The pinned version, or else the latest intact one. A newer one that is damaged or missing is a warning."""
        if (pinned_version := self.pinned_version) is not None:
            return pinned_version
        versions = self.versions
        with contextlib.suppress(EtudeError, OSError):  # the learner reports a damaged checkpoint
            expected = load_metadata(self.workspace.get_checkpoint_path(self.name), _CheckpointState).version
            if expected > versions[-1]:
                path = self.workspace.get_version_path(self.name, expected)
                emit_warning(f"{path} is missing, so an earlier version is used; `etude practice` writes it again.")
        return self._find_latest_intact_version(versions)

    def _find_latest_intact_version(self, versions: list[int]) -> int:
        for version in filter(None, reversed(versions)):
            if not find_tensor_damage(path := self.workspace.get_version_path(self.name, version)):
                return version
            emit_warning(f"{path} is damaged, so an earlier version is used.")
        return 0

    def get_previous_version(self, version: int) -> int:
        """Return the latest intact version before `version`, or 0."""
        return self._find_latest_intact_version([earlier for earlier in self.versions if earlier < version])

    def require_version_path(self, version: int) -> str:
        """Return `get_version_path(version)`. Raise `EtudeError` if that version is missing or damaged."""
        if version not in self.versions:
            raise EtudeError(f"There is no version {version}; this task has versions {format_versions(self.versions)}.")
        if version and find_tensor_damage(path := self.workspace.get_version_path(self.name, version)):
            raise DamagedFileError(f"{path} is damaged; choose another version with `etude rollback VERSION`.")
        return self.get_version_path(version)

    def get_version_path(self, version: int) -> str:
        """Return the path of `version` relative to the workspace's root, as `UsePolicy` takes it."""
        if version:
            path = self.workspace.get_version_path(self.name, version)
        else:
            path = self.workspace.get_model_path(self.pretrain_request.model)
        return str(path.relative_to(self.workspace.root))
