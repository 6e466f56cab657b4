"""Synchronizes a robot's workspace with its host's. Episodes also stay on the robot, so a failed upload loses none."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Iterator
from pathlib import Path

from etude_core.errors import EtudeError
from etude_core.storage.summary_file import is_summary_intact
from etude_core.transport import file_transfer
from etude_core.transport.messages import Acknowledgment, FileChunk, FileChunkRequest, Manifest, ManifestRequest
from etude_core.transport.pairing import Pairing
from etude_core.transport.reconnecting_client import ReconnectingClient

CONNECT_TIMEOUT_S = 5.0
REQUEST_TIMEOUT_S = 30.0
SYNC_INTERVAL_S = 2.0  # between synchronizations that nothing has requested
ENCODER_CONFIG_FILE = "workspace.json"


class SyncClient:
    """Uploads episodes and downloads models. The robot's labels take precedence, and the host's choice of models.

    `error_message` is that of the latest background synchronization, or empty if it succeeded.
    """

    def __init__(self, root: Path, pairing: Pairing) -> None:
        self._root = root
        self._host_address = pairing.host_address
        self._client = ReconnectingClient(pairing.host_address.get_url("depot"), pairing)
        self._host_checksums: dict[str, int] = {}  # of the host's summaries and metadata files, by path
        self._uploaded_mtimes_ns: dict[str, int] = {}  # of each summary, as of its upload
        self._sync_requests: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self.error_message = ""

    def _request_manifest(self, include_all: bool, timeout_s: float = REQUEST_TIMEOUT_S) -> Manifest:
        return self._client.call(ManifestRequest(include_all), Manifest, timeout_s)

    def _upload_file(self, path: str) -> None:
        for offset in itertools.count(0, file_transfer.FILE_CHUNK_BYTES):
            chunk = file_transfer.read_file_chunk(self._root, path, offset)
            self._client.call(chunk, Acknowledgment, REQUEST_TIMEOUT_S)
            if chunk.checksum:
                return

    def _download_file(self, path: str) -> None:
        for offset in itertools.count(0, file_transfer.FILE_CHUNK_BYTES):
            chunk = self._client.call(FileChunkRequest(path, offset), FileChunk, REQUEST_TIMEOUT_S)
            file_transfer.write_file_chunk(self._root, chunk)
            if chunk.checksum:
                return

    def _upload_episodes(self) -> None:
        """Upload new episodes and changed labels. A summary goes last, since it marks its episode as complete."""
        for path in file_transfer.list_summary_files(self._root):
            summary_path = self._root / path
            mtime_ns = summary_path.stat().st_mtime_ns
            if self._uploaded_mtimes_ns.get(path) == mtime_ns:
                continue
            if path in self._host_checksums and not is_summary_intact(summary_path.parent):
                continue  # the host's copy may have the only record of a label
            if path not in self._host_checksums:
                for data_path in file_transfer.list_episode_data_files(self._root, path):
                    self._upload_file(data_path)
            checksum = file_transfer.compute_crc32(summary_path)
            if self._host_checksums.get(path) != checksum:
                self._upload_file(path)
            self._host_checksums[path] = checksum
            self._uploaded_mtimes_ns[path] = mtime_ns

    def _sync_once(self) -> None:
        self._upload_episodes()
        for path, checksum in file_transfer.list_metadata_files(self._root).items():
            if self._host_checksums.get(path) != checksum:
                self._upload_file(path)
                self._host_checksums[path] = checksum
        for path in self._request_manifest(include_all=False).models:
            if not (self._root / path).exists():
                self._download_file(path)

    def run_initial_sync(self) -> None:
        """Give each side the files that only the other has. Raise `EtudeError` if the host is unreachable."""
        try:
            self._request_manifest(include_all=False, timeout_s=CONNECT_TIMEOUT_S)
        except EtudeError as error:
            endpoint = f"{self._host_address.host}:{self._host_address.port}"
            raise EtudeError(
                f"The host at {endpoint} does not answer to this key; run `etude serve` there, or pair again. ({error})"
            ) from error
        manifest = self._request_manifest(include_all=True)
        local_checksums = file_transfer.list_metadata_files(self._root)
        encoder_checksums = {files.get(ENCODER_CONFIG_FILE) for files in (local_checksums, manifest.metadata_files)}
        if len(encoder_checksums - {None}) > 1:
            raise EtudeError("The host's models use another encoder than these; run `etude serve` in a new workspace.")
        local_models = {
            *file_transfer.list_model_files(self._root, all_versions=True),
            *file_transfer.list_checkpoint_files(self._root),
        }
        for path in local_models.difference(manifest.models):
            self._upload_file(path)
        self._host_checksums = manifest.summaries | manifest.metadata_files
        for path, checksum in manifest.metadata_files.items():
            if local_checksums.get(path) != checksum:
                self._download_file(path)
        self._sync_once()

    def request_sync(self) -> threading.Event:
        """Return an event that is set once the host has the present episodes, and the workspace the host's models."""
        is_synced = threading.Event()
        self._sync_requests.put(is_synced)
        return is_synced

    def _run_sync_loop(self, stop_event: threading.Event) -> None:
        pending_requests: list[threading.Event] = []
        while not stop_event.is_set():
            with contextlib.suppress(queue.Empty):
                pending_requests.append(self._sync_requests.get(timeout=SYNC_INTERVAL_S))
            while not self._sync_requests.empty():
                pending_requests.append(self._sync_requests.get())
            try:
                self._sync_once()
            except (EtudeError, OSError) as error:
                self.error_message = str(error)
                continue
            self.error_message = ""
            while pending_requests:
                pending_requests.pop().set()
        self._client.close()

    @contextlib.contextmanager
    def start_background_sync(self) -> Iterator[None]:
        """Synchronize in a thread during the block, and once at its end. The next command uploads what remains."""
        stop_event = threading.Event()
        threading.Thread(target=self._run_sync_loop, args=(stop_event,), daemon=True).start()
        try:
            yield
            self.request_sync().wait(0 if self.error_message else CONNECT_TIMEOUT_S)
        finally:
            stop_event.set()

    def close(self) -> None:
        """Close the connection. After `start_background_sync`, its thread does that."""
        self._client.close()
