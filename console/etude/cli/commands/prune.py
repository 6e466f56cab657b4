"""`etude prune`: remove old policy versions and caches."""

import shutil
from argparse import Namespace

from etude.cli.output import print_result
from etude.cli.workspace_argument import require_workspace
from etude.housekeeping.disk_usage import format_size, measure_size_bytes
from etude.housekeeping.pruning import list_cache_paths, list_old_version_paths
from etude_core.errors import EtudeError


def run(arguments: Namespace) -> None:
    """Remove what `--cache` and `--keep-versions` select, or with `--dry-run` only measure it."""
    if not arguments.cache and not arguments.keep_versions:
        raise EtudeError("Say what to prune: --cache, --keep-versions N, or both.")
    workspace = require_workspace(arguments.workspace)
    with workspace.acquire_lock():
        version_paths = list_old_version_paths(workspace, arguments.keep_versions) if arguments.keep_versions else []
        cache_paths = list_cache_paths(workspace) if arguments.cache else []
        version_bytes = sum(map(measure_size_bytes, version_paths))
        cache_bytes = sum(map(measure_size_bytes, cache_paths))
        for path in [] if arguments.dry_run else [*version_paths, *cache_paths]:
            if path.is_dir(follow_symlinks=False):
                shutil.rmtree(path)
            else:
                path.unlink()
    print_result(
        arguments,
        f"{'Would remove' if arguments.dry_run else 'Removed'} {len(version_paths)} versions "
        f"({format_size(version_bytes)}) and {format_size(cache_bytes)} of caches.",
        "status",
        versions=len(version_paths),
        version_bytes=version_bytes,
        cache_bytes=cache_bytes,
        dry_run=arguments.dry_run,
    )
