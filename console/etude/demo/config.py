"""The user's options for a demo run, and the protocol that its stages follow."""

import hashlib
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from etude_core.config.training_settings import TrainingSettings
from etude_core.metaworld_tasks import TRAINING_TASKS, get_step_limit
from etude_core.schema.encoder_spec import EncoderSpec
from etude_core.schema.instruction import Instruction
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import RewardSource


def make_digest_suffix(values: object) -> str:
    """Return a hyphen and a short hash of `values`, or the empty string if `values` is empty."""
    return f"-{hashlib.sha256(msgspec.json.encode(values, order='sorted')).hexdigest()[:8]}" if values else ""


@dataclass(frozen=True)
class DemoOptions:
    task: str
    instruction: Instruction
    steps: int  # of practice, in total
    seed: int
    reward_source: RewardSource | Literal["sparse"]
    device: Literal["auto", "cpu", "cuda"]
    demonstration_count: int = 0  # of this task

    @property
    def model_name_suffix(self) -> str:
        """The part of a model's name that identifies this task's own demonstrations, if there are any."""
        if not self.demonstration_count:
            return ""
        return f"-{self.task}-{self.instruction.task_digest}-shown{self.demonstration_count}"

    @property
    def run_name(self) -> str:
        """The run's name with the default multi-task protocol. It omits `steps`, so a larger value resumes the run."""
        demonstrations = f"-shown{self.demonstration_count}" if self.demonstration_count else ""
        return f"{self.task}-{self.reward_source}{demonstrations}-seed{self.seed}-{self.instruction.task_digest}"


@dataclass(frozen=True)
class DemoConfig:
    """A protocol. The defaults are the multi-task one, which pretrains on other tasks than the one to learn."""

    training_tasks: tuple[str, ...] = tuple(TRAINING_TASKS)  # empty in the single-task protocol
    demonstrations_per_task: int = 5  # of each training task
    random_episodes_per_task: int = 2  # in each training task's scene
    max_demonstration_steps: int = 200
    reward_updates: int = 500  # the multi-task default of `reward.updates`
    policy_updates: int = 2000  # the multi-task default of `iql.updates`
    max_episode_steps: int = 128
    evaluation_episode_count: int = 25
    encoder_spec: EncoderSpec = EncoderSpec("int8")  # noqa: RUF009 (it is frozen)
    simulator_options: tuple[tuple[str, str], ...] = ()  # the items of `RobotOptions.simulator`
    environment_reference: str | None = None  # `FILE.py:FUNCTION` of a Gymnasium environment, in place of Meta-World
    settings: TrainingSettings | None = None  # None selects the workspace's `training.toml`

    @property
    def is_single_task(self) -> bool:
        """Whether the models train on the task's own demonstrations alone."""
        return not self.training_tasks

    @property
    def uses_imported_demonstrations(self) -> bool:
        return ("demonstrations", "imported") in self.simulator_options


def make_single_task_config(
    config: DemoConfig, task: str, camera_names: tuple[str, ...] = ("corner", "wrist")
) -> DemoConfig:
    """Return `config` with the single-task protocol for the Meta-World `task`."""
    return replace(
        config,
        training_tasks=(),
        max_demonstration_steps=get_step_limit(task),
        max_episode_steps=get_step_limit(task),
        simulator_options=(("cameras", ",".join(camera_names)),),
    )


def select_protocol(config: DemoConfig, options: DemoOptions, workspace: Workspace) -> DemoConfig:
    """Return the single-task version of `config` if the task has demonstrations, and otherwise `config`.

    Earlier releases added a task's demonstrations to the training tasks. A run that began so resumes so.
    """
    if not options.demonstration_count or workspace.get_run_directory(options.run_name).exists():
        return config
    return make_single_task_config(config, options.task)
