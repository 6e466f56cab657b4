"""Resolves a user's argument that is either a local path or a repository on the Hugging Face hub."""

import contextlib
import functools
import re
from pathlib import Path
from typing import Literal

from etude_core.errors import EtudeError
from etude_core.hub_timeouts import limit_hub_timeouts

_ALLOW_PATTERNS = {"dataset": ["meta/*", "data/*", "videos/*"], "model": None}
# LeRobot reads the tag of a dataset's format version, and not its default branch.
_PREFERRED_TAGS = {"dataset": ("v3.0", "v2.1", "v2.0"), "model": ()}


def resolve_path_or_download(
    path_or_repo_id: str, repo_type: Literal["dataset", "model"], revision: str | None = None
) -> Path:
    """Return the local path if it exists.

    Otherwise download `revision` of the repository into the hub's cache and return that path.
    """
    if (path := Path(path_or_repo_id).expanduser()).exists():
        return path
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path_or_repo_id):
        raise EtudeError(f"{path_or_repo_id} does not exist.")
    import huggingface_hub as hub  # slow to import, and rarely needed

    limit_hub_timeouts()
    hub.logging.set_verbosity_error()
    download = functools.partial(
        hub.snapshot_download, path_or_repo_id, repo_type=repo_type, allow_patterns=_ALLOW_PATTERNS[repo_type]
    )
    try:
        for tag in () if revision else _PREFERRED_TAGS[repo_type]:
            with contextlib.suppress(hub.errors.RevisionNotFoundError, hub.errors.LocalEntryNotFoundError):
                return Path(download(revision=tag))
        return Path(download(revision=revision))
    except Exception as error:  # the hub propagates the exceptions of whichever HTTP library it uses
        raise EtudeError(
            f"{path_or_repo_id} is not a local directory, "
            f"and cannot be downloaded from Hugging Face ({type(error).__name__}); "
            "check the name, the connection and HF_TOKEN."
        ) from error
