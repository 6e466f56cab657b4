"""Opens a workspace whose models may be on a paired host."""

import contextlib
from pathlib import Path

from etude.sync.client import SyncClient
from etude_core.storage.workspace import Workspace
from etude_core.transport.pairing import Pairing


def open_synced_workspace(root: Path) -> Workspace:
    """Return the workspace at `root`, synchronized with its host if it is paired.

    Commands that select a model before they launch services need this: another robot may have trained a newer one.
    """
    workspace = Workspace(root)
    if pairing := Pairing.load(root):
        with workspace.acquire_lock(), contextlib.closing(SyncClient(root, pairing)) as sync_client:
            sync_client.run_initial_sync()
    return workspace
