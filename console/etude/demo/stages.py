"""The stages of learning on a simulated robot. Each reads the workspace first and does only what is missing."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from etude.demo.config import DemoConfig, DemoOptions, make_digest_suffix
from etude.demo.imported_demonstrations import convert_demonstrations, list_imported_demonstrations
from etude.demo.lock_step_runner import EpisodeRequest, LockStepRunner
from etude.demo.run_plan import RunPlan, plan_run
from etude.reporting.learner_metrics import LearnerMetricsLog
from etude.services.event_loop import EventLoop, start_event_loop
from etude.services.launcher import SERVER_MODULES
from etude.training.instruction_augmentation import augment_demonstrations
from etude.ui.keyboard import Keyboard
from etude.ui.state import Stage, UiState
from etude_core.config.training_settings import TrainingSettings, save_run_config
from etude_core.errors import EtudeError
from etude_core.metaworld_tasks import TASK_INSTRUCTIONS, TRAINING_TASKS
from etude_core.schema.episode_records import Disturbance, EpisodePurpose, EpisodeSummary, SceneSeed, StartCommand
from etude_core.schema.instruction import Instruction
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import (
    Acknowledgment,
    Demonstrations,
    OpenRun,
    Pretrain,
    ServiceRole,
    TrainReward,
    UsePolicy,
    UseReward,
)
from etude_core.transport.service import Device, RobotOptions

MAX_ATTEMPTS_PER_DEMONSTRATION = 4  # scripted demonstrators sometimes fail
FIRST_RANDOM_EPISODE_SEED = 1000


def compute_scene_seed(purpose: EpisodePurpose, run_seed: int, index: int) -> int:
    """Return the seed of the episode `index`. Each purpose has its own range, so evaluation layouts are held out."""
    block = {"demonstration": 0, "practice": 2 * run_seed + 1, "evaluation": 2 * run_seed + 2}[purpose]
    return block * 2**31 + index


class DemoStages:
    def __init__(self, config: DemoConfig, event_loop: EventLoop, settings: TrainingSettings) -> None:
        self.config = config
        self.event_loop = event_loop
        self._settings = settings
        self._runner = LockStepRunner(event_loop)
        training_config = settings.resolve_config("cpu")
        self.download_time_s = event_loop.initialize_services(config.encoder_spec, training_config.features)
        # Demonstrations with other cameras or another decision period belong to other series.
        robot_values: dict[str, object] = dict(config.simulator_options)
        if training_config.decision_period_s:
            robot_values["decision_period_s"] = training_config.decision_period_s
        self._series_suffix = make_digest_suffix(robot_values)
        self.episodes_by_series: dict[str, list[EpisodeSummary]] = defaultdict(list)
        for summary in event_loop.workspace.episodes.list_summaries():
            self.episodes_by_series[summary.start.series].append(summary)

    def plan_run(self, options: DemoOptions) -> RunPlan:
        """Return the training config and the names of the run that `options` selects."""
        learner_device = self.event_loop.ui_state.devices["learner"]
        return plan_run(options, self.config, self._settings, self.event_loop.workspace, learner_device)

    def run_episode(self, scene_seed: SceneSeed, start: StartCommand) -> None:
        """Run one episode, and append its summary to `episodes_by_series`."""
        self.episodes_by_series[start.series].append(self._runner.run_episode((scene_seed, start)))

    def _list_labeled_episodes(self, series: str) -> list[EpisodeSummary]:
        return [episode for episode in self.episodes_by_series[series] if episode.is_labeled]

    def _list_episode_names(self, series: str, outcome: str) -> list[str]:
        return [episode.episode for episode in self.episodes_by_series[series] if episode.outcome == outcome]

    def collect_demonstrations(
        self, task: str, episode_count: int, instruction: Instruction | None = None
    ) -> list[str]:
        """Run the scripted demonstrator until `task` has `episode_count` successes, and return their names."""
        instruction = instruction or Instruction.parse(TASK_INSTRUCTIONS[task])
        series = f"demonstrations.{task}.{instruction.task_digest}{self._series_suffix}"
        if self.config.uses_imported_demonstrations:
            return self._convert_imported_demonstrations(series, episode_count, instruction)
        while len(successes := self._list_episode_names(series, "success")) < episode_count:
            attempt_count = len(self._list_labeled_episodes(series))
            if attempt_count >= episode_count * MAX_ATTEMPTS_PER_DEMONSTRATION:
                raise EtudeError(
                    f"The scripted demonstrator of {task} succeeded in {len(successes)} of {attempt_count} episodes; "
                    f"expected {episode_count} successes."
                )
            seed = compute_scene_seed("demonstration", run_seed=0, index=attempt_count)
            self.run_episode(
                SceneSeed(task, seed, record_every_tick=self.config.is_single_task),
                StartCommand(instruction, "demonstration", series, self.config.max_demonstration_steps),
            )
        return successes[:episode_count]

    def _convert_imported_demonstrations(self, series: str, episode_count: int, instruction: Instruction) -> list[str]:
        workspace = self.event_loop.workspace
        episodes = self.episodes_by_series[series]
        if missing := list_imported_demonstrations(workspace, instruction)[len(episodes) : episode_count]:
            episodes += convert_demonstrations(workspace, missing, self.event_loop.robot_spec, instruction, series)
        return self._list_episode_names(series, "success")[:episode_count]

    def _collect_training_set(self, options: DemoOptions) -> Demonstrations:
        config = self.config
        names: list[str] = []
        total_count = config.demonstrations_per_task * len(config.training_tasks) + options.demonstration_count
        with self.event_loop.track_stage(Stage("demonstrations", "Demonstrate", total_count, "episodes")) as stage:
            for task in config.training_tasks:
                names += self.collect_demonstrations(task, config.demonstrations_per_task)
                stage.completed_count = len(names)
            names += self.collect_demonstrations(options.task, options.demonstration_count, options.instruction)
            stage.completed_count = total_count
        if config.is_single_task:
            return augment_demonstrations([self.event_loop.workspace.episodes.read_summary(name) for name in names])
        paraphrases = {TRAINING_TASKS[task][0]: list(TRAINING_TASKS[task][1:]) for task in config.training_tasks}
        return Demonstrations(list(dict.fromkeys(names)), paraphrases)

    def _collect_random_episodes(self) -> list[str]:
        """Run random actions in the training tasks' scenes. These episodes are the reward's negative examples."""
        config = self.config
        series = f"wanderings{self._series_suffix}"
        tasks = [task for task in config.training_tasks for _ in range(config.random_episodes_per_task)]
        stage = Stage("wanderings", "Record random episodes", len(tasks), "episodes")
        with self.event_loop.track_stage(stage):
            for index in range(len(self._list_labeled_episodes(series)), len(tasks)):
                stage.completed_count = index
                instruction = Instruction.parse(TASK_INSTRUCTIONS[tasks[index]])
                self.run_episode(
                    SceneSeed(tasks[index], FIRST_RANDOM_EPISODE_SEED + index, random_actions=True),
                    StartCommand(instruction, "demonstration", series, config.max_episode_steps),
                )
            stage.completed_count = len(tasks)
        return self._list_episode_names(series, "failure")

    def pretrain_policy(self, options: DemoOptions) -> Pretrain:
        """Collect demonstrations, train the reward and the policy, and load both into their servers."""
        event_loop = self.event_loop
        plan = self.plan_run(options)
        demonstrations = self._collect_training_set(options)
        if plan.reward_name and options.reward_source != "sparse":
            random_episodes = [] if self.config.is_single_task else self._collect_random_episodes()
            reward_request = TrainReward(
                model=plan.reward_name,
                demonstrations=replace(demonstrations, random_episodes=random_episodes),
                steps=plan.training_config.reward.updates,
                reward_source=options.reward_source,
            )
            event_loop.train_model(reward_request)
            event_loop.clients.call("reward", UseReward(plan.reward_name), Acknowledgment)
        request = Pretrain(
            model=plan.policy_name,
            reward=plan.reward_name,
            demonstrations=demonstrations,
            steps=plan.training_config.iql.updates,
            config=plan.training_config,
        )
        event_loop.train_model(request)
        policy_path = event_loop.workspace.get_model_path(request.model).relative_to(event_loop.workspace.root)
        event_loop.clients.call("policy", UsePolicy(str(policy_path)), Acknowledgment)
        return request

    def evaluate_policy(
        self, options: DemoOptions, stage_name: str, online_step_count: int, disturbance: Disturbance | None = None
    ) -> list[EpisodeSummary]:
        """Run the loaded policy without exploration noise. Every evaluation of a run uses the same layouts."""
        series = f"{self.plan_run(options).run_name}.evaluation-{online_step_count}"
        title = f"Evaluate {stage_name} practice"
        if disturbance:
            series += f"-{disturbance}"
            title += f" ({disturbance})"
        episode_count = self.config.evaluation_episode_count
        episodes = self._list_labeled_episodes(series)
        self.episodes_by_series[series] = episodes
        with self.event_loop.track_stage(Stage(stage_name, title, episode_count, "episodes", 0, episodes)) as stage:
            for index in range(len(episodes), episode_count):
                stage.completed_count = index
                seed = compute_scene_seed("evaluation", options.seed, index)
                self.run_episode(
                    SceneSeed(options.task, seed, disturbance=disturbance),
                    StartCommand(options.instruction, "evaluation", series, self.config.max_episode_steps, seed),
                )
            stage.completed_count = episode_count
        return episodes

    def list_practice_episodes(self, options: DemoOptions) -> list[EpisodeSummary]:
        """Return the run's practice episodes so far."""
        return self.episodes_by_series[f"{self.plan_run(options).run_name}.practice"]

    def run_online_training(self, options: DemoOptions, pretrain_request: Pretrain) -> list[EpisodeSummary]:
        """Practice until the run has `options.steps` steps, and leave the final policy loaded in the policy server."""
        plan = self.plan_run(options)
        series = f"{plan.run_name}.practice"
        episodes = self.episodes_by_series[series]
        step_count = sum(episode.step_count for episode in episodes)
        stage = Stage("practice", "Practise", options.steps, "steps", step_count, episodes)

        def generate_requests() -> Iterator[EpisodeRequest]:
            while stage.completed_count < options.steps:
                max_steps = min(self.config.max_episode_steps, options.steps - stage.completed_count)
                seed = compute_scene_seed("practice", options.seed, len(episodes))
                start = StartCommand(options.instruction, "practice", series, max_steps, seed)
                yield SceneSeed(options.task, seed), start
                stage.completed_count += episodes[-1].step_count

        open_run_request = OpenRun(
            run=plan.run_name,
            instruction=options.instruction,
            pretraining=pretrain_request,
            seed=options.seed,
            episodes=[episode.episode for episode in episodes],
            config=pretrain_request.config,
        )
        run_directory = self.event_loop.workspace.get_run_directory(plan.run_name)
        if open_run_request.config:
            save_run_config(open_run_request.config, run_directory)
        with (
            self.event_loop.track_stage(stage),
            contextlib.closing(LearnerMetricsLog(run_directory / "tensorboard")) as metrics_log,
        ):
            self._runner.run_online_training(open_run_request, generate_requests(), episodes, metrics_log.write_update)
        return episodes


@contextlib.contextmanager
def start_simulation(
    config: DemoConfig,
    workspace: Workspace,
    device: Device,
    ui_state: UiState,
    as_json: bool,
    robot_module: str = "etude_robot.sim.metaworld",
) -> Iterator[DemoStages]:
    """Launch the servers and the robot, and yield the stages that use them.

    The robot is the Gymnasium environment of `config` if it has one, and otherwise the module `robot_module`.
    """
    simulator_options = dict(config.simulator_options)
    if config.environment_reference:
        robot_module = "etude_robot.sim.gymnasium_robot"
        simulator_options["environment"] = config.environment_reference
    modules: dict[ServiceRole, str] = {**SERVER_MODULES, "robot": robot_module}
    settings = config.settings or TrainingSettings.load(workspace.root)
    robot_options = RobotOptions(settings.resolve_config("cpu").decision_period_s, simulator_options)
    with start_event_loop(
        workspace, device, modules, ui_state, Keyboard({}), as_json, robot_options=robot_options
    ) as event_loop:
        yield DemoStages(config, event_loop, settings)
