"""The host's counterpart of `SyncClient`. It also reports the services' health to each robot."""

from collections.abc import Callable
from pathlib import Path

from etude_core.transport import file_transfer
from etude_core.transport.messages import (
    FileChunk,
    FileChunkRequest,
    HealthReport,
    HealthRequest,
    Hello,
    Manifest,
    ManifestRequest,
    Ready,
)
from etude_core.transport.service import Handlers


def make_sync_handlers(root: Path, get_health: Callable[[], HealthReport]) -> Handlers:
    """Return the request handlers that list, read and write the files of the host's workspace `root`."""

    def make_manifest(request: ManifestRequest) -> Manifest:
        models = file_transfer.list_model_files(root, all_versions=request.include_all)
        if not request.include_all:
            return Manifest(models)
        summaries = {path: file_transfer.compute_crc32(root / path) for path in file_transfer.list_summary_files(root)}
        return Manifest(
            models=models + file_transfer.list_checkpoint_files(root),
            metadata_files=file_transfer.list_metadata_files(root),
            summaries=summaries,
        )

    return {
        Hello: lambda _: Ready("cpu"),
        HealthRequest: lambda _: get_health(),
        ManifestRequest: make_manifest,
        FileChunkRequest: lambda request: file_transfer.read_file_chunk(root, request.path, request.offset),
        FileChunk: lambda chunk: file_transfer.write_file_chunk(root, chunk),
    }
