"""Collects a workspace's tasks, models, versions, disk use and problems. It takes no lock and writes nothing."""

import contextlib
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from etude.housekeeping.disk_usage import measure_size_bytes
from etude.training import runs
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.storage.episode_store import format_damage_warning
from etude_core.storage.safetensors_io import find_tensor_damage
from etude_core.storage.workspace import Workspace

_MEASURED_DIRECTORIES = ("episodes", "models", "runs", "cache", "trash", "logs")


@dataclass(frozen=True)
class RunStatus:
    """One run. The field names of this class and of the next two are those of `etude status --json`."""

    policy: str  # the pretrained model
    versions: list[int]
    pinned_version: int | None


@dataclass(frozen=True)
class TaskStatus:
    """One task."""

    instruction: str
    digest: str
    episodes: dict[str, dict[str, int]]  # counts by purpose, then by outcome
    runs: list[RunStatus]


@dataclass
class WorkspaceStatus:
    """One workspace. `reward` and `policy` name the latest trained models."""

    tasks: list[TaskStatus] = field(default_factory=list)
    reward: str | None = None
    policy: str | None = None
    models: list[str] = field(default_factory=list)
    trashed_episodes: int = 0
    unfinished_episodes: int = 0
    disk_bytes: dict[str, int] = field(default_factory=dict)  # by directory
    free_bytes: int = 0
    problems: list[str] = field(default_factory=list)


@contextlib.contextmanager
def _collect_error(problems: list[str]) -> Iterator[None]:
    """Append the message of an error in the block to `problems`, and continue after the block."""
    try:
        yield
    except (EtudeError, OSError) as error:
        problems.append(str(error))


def _collect_runs(workspace: Workspace, problems: list[str]) -> dict[str, list[RunStatus]]:
    """Return the runs by task digest."""
    runs_by_task = defaultdict(list)
    for directory in sorted(workspace.root.glob("runs/*/")):
        pinned_version = None
        with _collect_error(problems):
            pinned_version = runs.read_pinned_version(workspace, directory.name)
        task_digest, _, policy = directory.name.partition("-")
        versions = sorted({0, *workspace.list_versions(directory.name)})
        runs_by_task[task_digest].append(RunStatus(policy, versions, pinned_version))
    return runs_by_task


def _collect_tasks(summaries: list[EpisodeSummary], runs_by_task: dict[str, list[RunStatus]]) -> list[TaskStatus]:
    counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    texts = {}
    for summary in summaries:
        digest = summary.start.instruction.task_digest
        texts[digest] = summary.start.instruction.text
        counts[digest][summary.start.purpose][summary.outcome] += 1
    return [
        TaskStatus(
            instruction=text,
            digest=digest,
            episodes={purpose: dict(outcomes) for purpose, outcomes in counts[digest].items()},
            runs=runs_by_task.get(digest, []),
        )
        for digest, text in texts.items()
    ]


def _verify_files(workspace: Workspace, summaries: list[EpisodeSummary], problems: list[str]) -> None:
    for summary in summaries:
        with _collect_error(problems):
            if damage := workspace.episodes.find_damage(summary.episode):
                problems.append(format_damage_warning(summary.episode, damage))
    for pattern in ("models/[!.]*.safetensors", "runs/**/[!.]*.safetensors"):
        for path in sorted(workspace.root.glob(pattern)):
            with _collect_error(problems):
                problems += filter(None, [find_tensor_damage(path)])


def collect_status(workspace: Workspace, verify_files: bool = False) -> WorkspaceStatus:
    """Return the status of `workspace`. With `verify_files`, read every journal, video and model as well."""
    scan = workspace.episodes.scan_episodes()
    problems = scan.problems
    status = WorkspaceStatus(
        tasks=_collect_tasks(scan.summaries, _collect_runs(workspace, problems)),
        models=sorted(path.stem for path in workspace.root.glob("models/*.safetensors") if "." not in path.stem),
        trashed_episodes=len(workspace.trash.scan_episodes().summaries),
        unfinished_episodes=len(scan.unfinished_directories),
        disk_bytes={name: measure_size_bytes((workspace.root / name).resolve()) for name in _MEASURED_DIRECTORIES},
        free_bytes=shutil.disk_usage(workspace.root).free,
        problems=problems,
    )
    with _collect_error(problems):
        status.reward = runs.get_latest_reward(workspace)
    with _collect_error(problems):
        if pretraining := runs.get_latest_pretraining(workspace):
            status.policy = pretraining.model
            if not (path := workspace.get_model_path(pretraining.model)).exists():
                problems.append(f"{path} is missing; run `etude train`.")
    if verify_files:
        _verify_files(workspace, scan.summaries, problems)
    return status
