"""Trains a workspace's models from Python, with the code of `etude train`."""

import json
import os
import threading
from collections.abc import Iterator, Mapping

from etude.api.arguments import PathArgument, check_choice, resolve_workspace_root
from etude.training.options import TrainingOptions, TrainingPart
from etude.training.pipeline import TrainingResult, train_models
from etude_core.errors import EtudeError
from etude_core.schema.base_policy_spec import PolicyHead
from etude_core.transport.service import Device


def _format_assignments(settings: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    """Yield `KEY=VALUE` for each value of the nested `settings`. JSON's scalars and lists are also TOML."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _format_assignments(value, f"{prefix}{key}.")
            continue
        try:
            text = json.dumps(os.fspath(value) if isinstance(value, os.PathLike) else value, ensure_ascii=False)
        except TypeError as error:
            raise EtudeError(f"settings[{prefix + key!r}] is {value!r}; expected a number, text or a list.") from error
        yield f"{prefix}{key}={text}"


def train(
    path: PathArgument,
    *,
    part: TrainingPart | None = None,
    updates: int | None = None,
    settings: Mapping[str, object] | None = None,
    device: Device = "auto",
    head: PolicyHead | None = None,
    base: str | None = None,
    base_inputs: Mapping[str, str] | None = None,
    base_timeout_s: float = 5.0,
    reward: str | None = None,
    python: str = "",
) -> TrainingResult:
    """Train the reward and pretrain the policy on the demonstrations of the workspace `path`.

    Like `etude train`, it locks the workspace, starts and stops its own worker processes, and prints its progress.
    Call it from the main thread.

    Args:
        path: The workspace's directory.
        part: "reward" trains only the reward. "policy" reuses a reward that was trained in that way.
        updates: The policy's gradient steps, or the reward's if `part` is "reward".
        settings: Overrides of `training.toml`, such as `{"sac.gamma": 0.97}` or `{"sac": {"gamma": 0.97}}`.
        device: "cpu", "cuda", or "auto" for a GPU if there is one.
        head: "direct", "flow" or "dsrl". With neither `head` nor `base`, those of the previous training apply.
        base: A frozen policy to correct: a LeRobot checkpoint, `ws://HOST:PORT` or `FILE.py:Class`.
        base_inputs: The base's name for each of the robot's cameras, or for its state.
        base_timeout_s: The time to wait for each of the base's answers.
        reward: "rewind", "value", "both", or a plugin as `FILE.py:Class`. None selects the previous training's.
        python: The interpreter of the checkpoint and the plugins. Empty selects the present one.

    Raises:
        EtudeError: An argument is invalid, the workspace is in use or has no demonstration, or a worker failed.
    """
    check_choice("device", device, Device)
    if part is not None:
        check_choice("part", part, TrainingPart)
    if head is not None:
        check_choice("head", head, PolicyHead)
    if not base_timeout_s > 0:
        raise EtudeError(f"base_timeout_s is {base_timeout_s!r}; expected a positive number.")
    if threading.current_thread() is not threading.main_thread():
        raise EtudeError("train must be called from the main thread, since it handles SIGINT while its workers stop.")
    options = TrainingOptions(
        part=part,
        updates=updates,
        assignments=list(_format_assignments(settings or {})),
        device=device,
        head=head,
        base=base,
        base_inputs=base_inputs or {},
        base_timeout_s=base_timeout_s,
        reward=reward,
        python=python,
    )
    return train_models(resolve_workspace_root(path), options)
