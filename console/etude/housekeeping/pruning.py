"""Selects the policy versions and the caches that `etude prune` removes."""

from pathlib import Path

from etude.training.names import SeriesName
from etude.training.runs import read_pinned_version
from etude_core.storage.safetensors_io import find_tensor_damage
from etude_core.storage.workspace import Workspace

# Everything here is rebuilt from episodes. The ONNX encoders are not listed, since rebuilding them needs a download.
_CACHE_PATTERNS = ("frames", "suggestions", "policy.onnx", "*/features", "*/places")


def list_cache_paths(workspace: Workspace) -> list[Path]:
    """Return the frame cache, the feature caches and the other caches that grow with the episodes."""
    return sorted(path for pattern in _CACHE_PATTERNS for path in workspace.cache_directory.glob(pattern))


def list_old_version_paths(workspace: Workspace, keep_count: int) -> list[Path]:
    """Return the version files of each run that precede its latest `keep_count` intact ones.

    Version 0, a pinned version and every version that has been evaluated are left out.
    """
    summaries = (*workspace.episodes.list_summaries(), *workspace.trash.scan_episodes().summaries)
    evaluated = {
        (f"{series.task_digest}-{series.model}", series.version)
        for series in map(SeriesName.parse, {summary.start.series for summary in summaries})
        if series and series.kind == "eval"
    }
    paths = []
    for run in sorted(directory.name for directory in workspace.root.glob("runs/*/")):
        pinned_version = read_pinned_version(workspace, run)
        kept_count = 0
        for version in reversed(workspace.list_versions(run)):
            path = workspace.get_version_path(run, version)
            if kept_count < keep_count:
                kept_count += find_tensor_damage(path) is None
            elif version not in (0, pinned_version) and (run, version) not in evaluated:
                paths.append(path)
    return paths
