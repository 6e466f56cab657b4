"""Decides what an import does with each episode of a dataset, without writing anything."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from etude.datasets.dataset_profile import DatasetProfile
from etude.datasets.duplicate_index import DuplicateIndex, compute_fingerprint, has_varying_values
from etude.datasets.image_instructions import read_image_instructions
from etude.datasets.import_history import get_import_batch
from etude.datasets.lerobot_reader import EpisodeEntry, EpisodeRows, LeRobotReader
from etude.datasets.outcome_inference import infer_outcome
from etude.datasets.policy_episodes import read_policy_episode_indices
from etude.datasets.robot_types import get_robot_family, get_robot_type
from etude.datasets.schema_mapping import (
    SchemaMapping,
    make_identity_mapping,
    make_schema_mapping,
    validate_joint_units,
)
from etude_core.config.rig_config import load_rig_config
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import EpisodeSummary, Outcome
from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import RobotSpec
from etude_core.schema.task_names import match_existing_task, normalize_task_name, replace_images
from etude_core.storage.workspace import Workspace
from etude_robot.factory import load_robot_spec

_ROLLOUT_NAME_PATTERN = re.compile(r"(^|/)(eval|rollout)_[^/]*$")  # LeRobot's names for a policy's own episodes

# What the plan found out about an episode. `import_notes` has a sentence for each.
Finding = Literal[
    "no_instruction",
    "repeated",
    "known",
    "known_as_recorded",
    "known_with_differences",
    "known_under_other_task",
    "assumed_success",
    "unlabelled",
    "policy_driven",
    "paired_by_timestamp",
    "joined_tasks",
]


@dataclass(frozen=True)
class ImportOptions:
    """The flags of `etude import`."""

    reward_only: bool = False
    instruction: Instruction | None = None  # replaces the dataset's own sentences
    outcome: Outcome | None = None  # replaces the dataset's own outcomes
    camera_mapping: Mapping[str, str] = field(default_factory=dict)  # the dataset's name, by the robot's
    same_joint_order: bool = False
    default_instruction: Instruction | None = None  # for episodes with no valid sentence
    same_robot: bool = False  # ignores the dataset's `robot_type`
    replace_existing: bool = False
    source: str = ""  # the dataset's absolute path or hub name; its directory if empty


@dataclass(frozen=True)
class PlannedEpisode:
    """An episode that the import writes."""

    entry: EpisodeEntry
    fingerprint: str
    instructions: list[Instruction]  # the given instruction, then any with crops
    outcome: Outcome
    step_count: int  # at the robot's rate
    is_policy_driven: bool


def resolve_instruction(
    entry: EpisodeEntry, rows: EpisodeRows, instruction_override: Instruction | None
) -> Instruction:
    """Return `instruction_override`, or else the episode's own task. Raise `EtudeError` if that is invalid."""
    try:
        return instruction_override or Instruction.parse(rows.task)
    except EtudeError as error:
        listed = entry.metadata.get("tasks")
        cause = f"its own is invalid. {error}"
        if not rows.task and isinstance(listed, list) and len(listed) > 1:
            cause = f"it lists {len(listed)} tasks, and its rows do not say which of them applies."
        raise EtudeError(f"Episode {entry.index} needs --instruction, since {cause}") from error


class ImportPlan:
    """Maps `dataset` to the robot of `workspace`, and plans each episode. Raises `EtudeError` for a refusal."""

    def __init__(self, workspace: Workspace, dataset: LeRobotReader, options: ImportOptions) -> None:
        self.workspace = workspace
        self.dataset = dataset
        self.options = options
        self.source = options.source or str(dataset.root.resolve())
        self.profile = DatasetProfile.from_dataset(dataset)
        self.robot_type: str | None = None  # of the workspace's robot, if the dataset is mapped to one
        self.episodes: list[PlannedEpisode] = []
        self.replaced_episodes: dict[str, None] = {}  # an ordered set of names
        self.findings: dict[Finding, list[int]] = defaultdict(list)  # episode indices
        self.outcome_sources: set[str] = set()
        # Loaded outside the block below, since an error in the rig is no mismatch of the dataset.
        rig_spec = (
            load_robot_spec(workspace) if workspace.rig_config_path.exists() and not options.reward_only else None
        )
        try:
            self.mapping = self._make_mapping(rig_spec)
        except EtudeError as error:
            raise EtudeError(
                f"The dataset does not fit this workspace's robot: {str(error).rstrip('.')}. "
                "Pass --reward-only to train the reward alone on it."
            ) from error
        self._image_instructions = read_image_instructions(dataset.root)
        self._policy_episode_indices = read_policy_episode_indices(dataset.root)
        self._duplicates = DuplicateIndex(workspace.episodes)
        self._planned_fingerprints: set[str] = set()
        # One summary per task digest, so that the cost of matching does not grow with the episode count.
        self._task_summaries = {
            summary.start.instruction.task_digest: summary for summary in workspace.episodes.list_summaries()
        }
        self._matched_tasks: dict[str, Instruction] = {}  # by normalized task name
        for entry in dataset.entries:
            self._plan_episode(entry, dataset.read_rows(entry))
        if len(self.findings["no_instruction"]) == dataset.episode_count:
            resolve_instruction(dataset.entries[0], dataset.read_rows(dataset.entries[0]), None)

    def _check_robot_type(self, robot_type: str) -> None:
        self.robot_type = robot_type
        families = {get_robot_family(robot_type), get_robot_family(self.profile.robot_type)}
        if len(families - {None}) > 1 and not self.options.same_robot:
            raise EtudeError(
                f"its robot_type is {self.profile.robot_type} and this workspace's is {robot_type} "
                "(if its robot_type is wrong, pass --same-robot)"
            )

    def _make_mapping(self, rig_spec: RobotSpec | None) -> SchemaMapping:
        workspace = self.workspace
        options = self.options
        profile = self.profile
        if options.reward_only:
            return make_identity_mapping(profile)
        for kind, column in (("action", self.dataset.action_column), ("state", self.dataset.state_column)):
            if column is None:
                raise EtudeError(f"it has no {kind} column, only {', '.join(self.dataset.info.features)}")
        if rig_spec:
            self._check_robot_type(get_robot_type(workspace, rig_spec))
            mapping = make_schema_mapping(profile, rig_spec, options.camera_mapping, options.same_joint_order)
            validate_joint_units(profile, mapping, load_rig_config(workspace.rig_config_path).arm)
            return mapping
        for summary in filter(workspace.is_own_robot_episode, reversed(workspace.episodes.list_summaries())):
            if not workspace.episodes.select_intact([summary]):
                continue
            robot = workspace.episodes.load(summary.episode).header.spec
            self._check_robot_type(get_robot_type(workspace, robot))
            return make_schema_mapping(
                profile, robot, options.camera_mapping, options.same_joint_order, has_joint_limits=False
            )
        if not profile.has_supported_actions:
            raise EtudeError("its actions are neither positions of its joints nor movements from -1 to 1")
        return make_identity_mapping(profile)

    def read_rows(self, episode: PlannedEpisode) -> EpisodeRows:
        """Return the rows of `episode`, whose `is_intervention` is None only if the operator drove throughout."""
        rows = self.dataset.read_rows(episode.entry)
        if not episode.is_policy_driven:
            return replace(rows, is_intervention=None)
        if rows.is_intervention is None:
            return replace(rows, is_intervention=np.zeros(len(rows.states), bool))
        return rows

    def _is_policy_driven(self, entry: EpisodeEntry, rows: EpisodeRows) -> bool:
        flags = rows.is_intervention
        if flags is None:
            return not self.profile.declared_spec and bool(_ROLLOUT_NAME_PATTERN.search(self.source))
        if self.profile.declared_spec and not flags.any():  # an export marks no teleoperated row as an intervention
            return entry.index in self._policy_episode_indices
        return not flags.all()

    def _resolve_instructions(self, entry: EpisodeEntry, rows: EpisodeRows) -> list[Instruction]:
        """Return the episode's instructions, or an empty list if it has no valid one."""
        if not self.options.instruction and (stored := self._image_instructions.get(entry.index)):
            return stored
        try:
            return [resolve_instruction(entry, rows, self.options.instruction)]
        except EtudeError:
            return [self.options.default_instruction] if self.options.default_instruction else []

    def _match_task(self, instruction: Instruction) -> Instruction:
        """Return `instruction` in the wording of its stored task, or else of its first occurrence in the dataset."""
        if same_digest := self._task_summaries.get(instruction.task_digest):
            return match_existing_task([same_digest], instruction)
        name = normalize_task_name(instruction)
        if name not in self._matched_tasks:
            self._matched_tasks[name] = match_existing_task(self._task_summaries.values(), instruction)
        return replace_images(self._matched_tasks[name], instruction.images)

    def _resolve_outcome(self, entry: EpisodeEntry, rows: EpisodeRows) -> tuple[Outcome, str | None]:
        """Return the outcome and its source, which is None if the dataset records none."""
        if self.options.outcome:
            return self.options.outcome, "--label"
        outcome, source = infer_outcome(entry.index, rows, self.profile.success_reward)
        return (outcome if source or self.profile.has_outcomes else "success"), source

    def _find_copies(self, episode: PlannedEpisode, rows: EpisodeRows) -> list[EpisodeSummary]:
        """Return the workspace's copies of `episode`."""
        copies = {summary.episode: summary for summary in self._duplicates.find_by_fingerprint(episode.fingerprint)}
        is_export = self.profile.declared_spec is not None
        if has_varying_values(rows) or is_export:
            matches = self._duplicates.find_by_values(self.mapping.convert_rows(rows))
            matches = matches + self._duplicates.find_by_values(rows) if is_export else matches
            task = " ".join(rows.task.casefold().split())
            for summary in matches:
                stored = summary.start.instruction
                is_same_task = (
                    stored.plain_text.casefold() == task or stored.task_digest == episode.instructions[0].task_digest
                )
                if is_same_task or (has_varying_values(rows) and (is_export or self.options.replace_existing)):
                    copies[summary.episode] = summary
            if matches and not copies:
                self.findings["known_under_other_task"].append(episode.entry.index)
        return list(copies.values())

    def _differs_from_copy(self, episode: PlannedEpisode, copy: EpisodeSummary) -> bool:
        """Return whether importing `episode` may give another result than the stored `copy`."""
        options = self.options
        if options.camera_mapping or options.same_joint_order:
            return True
        if (copy.outcome, copy.start.instruction.text) != (episode.outcome, episode.instructions[0].text):
            return True
        if options.reward_only:
            return self.workspace.is_own_robot_episode(copy)
        try:
            stored_spec = self.workspace.episodes.load(copy.episode).header.spec
        except EtudeError, OSError:
            return True
        return stored_spec.embodiment_key != self.mapping.spec.embodiment_key

    def _is_known(self, episode: PlannedEpisode, copies: list[EpisodeSummary]) -> bool:
        """Return whether `copies` keep `episode` out. A copy that trains only the reward yields to a mapped one."""
        options = self.options
        usable = [copy for copy in copies if options.reward_only or self.workspace.is_own_robot_episode(copy)]
        if any(get_import_batch(copy.episode) is None for copy in copies):
            self.findings["known_as_recorded"].append(episode.entry.index)
        elif options.replace_existing or not usable:
            return False
        elif all(self._differs_from_copy(episode, copy) for copy in usable):
            self.findings["known_with_differences"].append(episode.entry.index)
        self.findings["known"].append(episode.entry.index)
        return True

    def _plan_episode(self, entry: EpisodeEntry, rows: EpisodeRows) -> None:
        dataset = self.dataset
        if not (instructions := self._resolve_instructions(entry, rows)):
            self.findings["no_instruction"].append(entry.index)
            return
        first_camera = dataset.open_frame_source(entry, rows, min(dataset.camera_keys))
        fingerprint = compute_fingerprint(entry.index, rows, first_camera)
        if fingerprint in self._planned_fingerprints:
            self.findings["repeated"].append(entry.index)
            return
        self._planned_fingerprints.add(fingerprint)
        outcome, outcome_source = self._resolve_outcome(entry, rows)
        episode = PlannedEpisode(
            entry=entry,
            fingerprint=fingerprint,
            instructions=[self._match_task(instructions[0]), *instructions[1:]],
            outcome=outcome,
            step_count=len(self.mapping.compute_frame_indices(entry.frame_count)),
            is_policy_driven=self._is_policy_driven(entry, rows),
        )
        copies = self._find_copies(episode, rows)
        if self._is_known(episode, copies):
            return
        is_assumed_success = outcome == "success" and outcome_source is None
        if is_assumed_success and episode.is_policy_driven:
            evidence = "the dataset's name" if rows.is_intervention is None else "its intervention column"
            raise EtudeError(
                f"A policy drove episode {entry.index}, according to {evidence}, and the dataset records no outcome; "
                "pass --label success, --label failure, or --label unlabelled to label each episode later."
            )
        sources = [dataset.open_frame_source(entry, rows, key) for key in self.mapping.camera_keys.values()]
        checks: dict[Finding, bool] = {
            "assumed_success": is_assumed_success,
            "unlabelled": outcome == "unlabelled",
            "policy_driven": episode.is_policy_driven,
            "paired_by_timestamp": not all(source.is_in_row_order for source in sources),
            "joined_tasks": len(rows.sentences) > 1 and instructions[0].text == " ".join(rows.task.split()),
        }
        for finding in filter(checks.__getitem__, checks):
            self.findings[finding].append(entry.index)
        if outcome_source:
            self.outcome_sources.add(outcome_source)
        self.replaced_episodes |= dict.fromkeys(copy.episode for copy in copies)
        self.episodes.append(episode)
