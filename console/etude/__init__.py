"""Etude's Python interface: read a workspace's episodes, train on them, and run its policy and reward.

Each name is imported on first use, since every `etude` command imports this package. Only `load_policy` and
`load_reward` load torch, when they are called.
"""

import importlib

TYPE_CHECKING = False  # importing `typing` would take longer than the rest of this module
if TYPE_CHECKING:
    from etude.api.policy import Policy, load_policy
    from etude.api.reward import Reward, load_reward
    from etude.api.training import train
    from etude.api.workspace import Episode, Workspace, open_workspace
    from etude.training.pipeline import TrainingResult
    from etude_core.errors import EtudeError

__all__ = [
    "Episode",
    "EtudeError",
    "Policy",
    "Reward",
    "TrainingResult",
    "Workspace",
    "load_policy",
    "load_reward",
    "open_workspace",
    "train",
]

_MODULE_BY_NAME = {
    "Episode": "etude.api.workspace",
    "EtudeError": "etude_core.errors",
    "Policy": "etude.api.policy",
    "Reward": "etude.api.reward",
    "TrainingResult": "etude.training.pipeline",
    "Workspace": "etude.api.workspace",
    "load_policy": "etude.api.policy",
    "load_reward": "etude.api.reward",
    "open_workspace": "etude.api.workspace",
    "train": "etude.api.training",
}

if not TYPE_CHECKING:  # a type checker must still report a misspelled name

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'etude' has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__
