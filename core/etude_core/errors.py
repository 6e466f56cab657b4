"""The exceptions and warnings that the console reports without a traceback."""

import warnings


class EtudeError(Exception):
    """An error with a known cause. The message is one line that names the cause and, if there is one, the fix."""


class DamagedFileError(EtudeError):
    """A stored file is missing, truncated or corrupt. A file of a later format raises a plain `EtudeError`."""


class QuitRequested(Exception):
    """The operator asked to quit."""


class WorkspaceWarning(UserWarning):
    """A problem in the workspace that the command continues past, such as a skipped episode."""


def emit_warning(message: str) -> None:
    """Issue `message` as a `WorkspaceWarning`, which the command line prints on stderr."""
    warnings.warn(message, WorkspaceWarning, stacklevel=2)
