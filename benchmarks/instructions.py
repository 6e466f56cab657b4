"""Pushing one of four objects, specified by an image (the value) or by text (the baseline). It resumes by stages.

The demonstrations are recorded with text only, and get their images from the open-vocabulary detector. The policies use
the layout encoder.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from benchmarks.common.demo_runs import expose_benchmarks_to_services
from benchmarks.common.prompt_images import PromptStyle, compute_true_box, render_prompt_image
from benchmarks.common.reporting import Measurements, make_argument_parser, print_measurement
from benchmarks.environments.tabletop.objects import SEEN_OBJECTS, UNSEEN_OBJECTS, SceneObject
from etude.demo.config import DemoConfig
from etude.demo.lock_step_runner import LockStepRunner
from etude.demo.stages import DemoStages, start_simulation
from etude.training import instruction_augmentation
from etude.ui.state import UiState, compute_success_rate
from etude_core.schema.episode_records import EpisodePurpose, EpisodeSummary, SceneSeed, StartCommand
from etude_core.schema.instruction import ImagePart, Instruction, TextPart
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import (
    Acknowledgment,
    AnnotateCrops,
    Crop,
    CropAnnotation,
    OpenRun,
    Pretrain,
    RewardSource,
    TrainReward,
    UsePolicy,
    UseRanking,
)
from etude_core.vision import prompt_images

DETECTOR = "google/owlvit-base-patch32"
RESULTS_DIRECTORY = Path("benchmark-results/instructions")
DEMONSTRATION_COUNT = 2 * len(SEEN_OBJECTS)
FEW_SHOT_DEMONSTRATION_COUNT = 2
EVALUATION_COUNT = 60
EPISODE_STEPS = 110
MIN_CROP_IOU = 0.5  # a crop with this intersection over union is correct

InstructionFactory = Callable[[SceneObject, int], Instruction]


def make_text_instruction(scene_object: SceneObject, seed: int = 0) -> Instruction:
    """Return the instruction that describes `scene_object` in words."""
    return Instruction.parse(f"push the {scene_object.description}")


def make_image_instruction_factory(style: PromptStyle) -> InstructionFactory:
    """Return a factory of instructions that show the object in the given `style`."""
    return lambda scene_object, seed: Instruction.from_parts(
        [TextPart("push"), ImagePart("", prompt_images.encode_jpeg(render_prompt_image(scene_object, style, seed)))]
    )


@contextlib.contextmanager
def start_tabletop(results: Path) -> Iterator[TabletopExperiment]:
    """Launch the services and the tabletop simulator on the workspace `results`."""
    workspace = Workspace(results.resolve())
    expose_benchmarks_to_services()
    robot_module = "benchmarks.environments.tabletop"
    with (
        contextlib.redirect_stdout(sys.stderr),
        start_simulation(
            config=DemoConfig(),
            workspace=workspace,
            device="auto",
            ui_state=UiState(),
            as_json=False,
            robot_module=robot_module,
        ) as stages,
    ):
        yield TabletopExperiment(stages)


class TabletopExperiment:
    """The benchmark's stages. Each does only what the workspace does not have yet."""

    def __init__(self, stages: DemoStages) -> None:
        self.stages = stages
        self.workspace = stages.event_loop.workspace
        self.call = stages.event_loop.clients.call

    def run_episodes(
        self,
        series: str,
        purpose: EpisodePurpose,
        scene_objects: list[SceneObject],
        make_instruction: InstructionFactory,
        seeds: range,
    ) -> list[EpisodeSummary]:
        """Run an episode of `series` for each of `seeds`, cycling through `scene_objects`. Return the summaries."""
        for seed in seeds[len(self.stages.episodes_by_series[series]) :]:
            scene_object = scene_objects[seed % len(scene_objects)]
            self.stages.run_episode(
                SceneSeed(scene_object.task, seed),
                StartCommand(
                    instruction=make_instruction(scene_object, seed),
                    purpose=purpose,
                    series=series,
                    max_steps=EPISODE_STEPS,
                    seed=seed,
                ),
            )
        return self.stages.episodes_by_series[series][: len(seeds)]

    def collect_demonstrations(self) -> list[str]:
        """Record the demonstrations, and return the names of the successful ones."""
        summaries = self.run_episodes(
            "shown", "demonstration", SEEN_OBJECTS, make_text_instruction, range(DEMONSTRATION_COUNT)
        )
        return [episode.episode for episode in summaries if episode.outcome == "success"]

    def pretrain_policy(self, name: str, episodes: list[str], reward_source: RewardSource = "rewind") -> Pretrain:
        """Train a reward and a policy as `etude train` does, and load the policy into its server."""
        demonstrations = instruction_augmentation.augment_demonstrations(
            [*map(self.workspace.episodes.read_summary, episodes)]
        )
        self.stages.event_loop.train_model(
            TrainReward(f"reward-{name}", demonstrations, DemoConfig.reward_updates, reward_source)
        )
        self.stages.event_loop.train_model(request := Pretrain(name, f"reward-{name}", demonstrations, 2500))
        self.call("policy", UsePolicy(f"models/{name}.safetensors"), Acknowledgment)
        return request

    def annotate_crops(self) -> dict[str, list[Crop]]:
        """Add crops to each demonstration's instruction, and return them by episode."""
        path = self.workspace.root / "crops.json"
        crops_by_episode = msgspec.json.decode(path.read_bytes(), type=dict[str, list[Crop]]) if path.exists() else {}
        for name in [name for name in self.collect_demonstrations() if name not in crops_by_episode]:
            annotation = self.call("policy", AnnotateCrops(name, DETECTOR), CropAnnotation)
            self.workspace.episodes.set_image_instruction(name, annotation.instruction)
            path.write_bytes(msgspec.json.encode(crops_by_episode := crops_by_episode | {name: annotation.crops}))
        return crops_by_episode

    def pretrain_on_text(self) -> Pretrain:
        """Pretrain on the text instructions only."""
        return self.pretrain_policy("words", self.collect_demonstrations())

    def pretrain_on_images(self) -> Pretrain:
        """Pretrain on the text instructions and their cropped versions."""
        self.pretrain_on_text()  # must come first, while no demonstration has an image
        self.annotate_crops()
        return self.pretrain_policy("pictures", self.collect_demonstrations())

    def measure_success_rate(
        self,
        series: str,
        scene_objects: list[SceneObject],
        make_instruction: InstructionFactory,
        episode_count: int = EVALUATION_COUNT,
    ) -> float:
        """Evaluate the loaded policy on `episode_count` held-out layouts."""
        return (
            compute_success_rate(
                self.run_episodes(
                    series, "evaluation", scene_objects, make_instruction, range(10**6, 10**6 + episode_count)
                )
            )
            or 0.0
        )


def _compute_iou(box: np.ndarray, other_box: np.ndarray) -> float:
    intersection = (np.minimum(box[2:], other_box[2:]) - np.maximum(box[:2], other_box[:2])).clip(0).prod()
    return float(intersection / ((box[2:] - box[:2]).prod() + (other_box[2:] - other_box[:2]).prod() - intersection))


def _measure_generalization(experiment: TabletopExperiment) -> Measurements:
    experiment.pretrain_on_text()
    text_unseen_rate = experiment.measure_success_rate("words.unseen", UNSEEN_OBJECTS, make_text_instruction)
    text_seen_rate = experiment.measure_success_rate("words.seen", SEEN_OBJECTS, make_text_instruction)
    crops = [
        (experiment.workspace.episodes.read_summary(name), episode_crops[0])
        for name, episode_crops in experiment.annotate_crops().items()
        if episode_crops
    ]
    is_correct = [
        _compute_iou(np.array(crop.box), compute_true_box(summary.scene_seed)) >= MIN_CROP_IOU
        for summary, crop in crops
        if summary.scene_seed
    ]
    yield "crops_right", float(np.mean(is_correct))
    yield "crops_made", len(crops) / len(experiment.collect_demonstrations())
    pretraining = experiment.pretrain_on_images()
    yield (
        "unseen_object_success",
        experiment.measure_success_rate("photo.unseen", UNSEEN_OBJECTS, make_image_instruction_factory("photo")),
        text_unseen_rate,
    )
    yield (
        "seen_object_success",
        experiment.measure_success_rate("photo.seen", SEEN_OBJECTS, make_image_instruction_factory("photo")),
        text_seen_rate,
    )
    yield (
        "other_viewpoint_success",
        experiment.measure_success_rate(
            "viewpoint.unseen", UNSEEN_OBJECTS, make_image_instruction_factory("viewpoint")
        ),
        text_unseen_rate,
    )
    yield (
        "sketch_success",
        experiment.measure_success_rate("sketch.unseen", UNSEEN_OBJECTS, make_image_instruction_factory("sketch")),
        text_unseen_rate,
    )
    experiment.call("policy", UseRanking(pretraining.reward), Acknowledgment)
    yield (
        "ranked_unseen_object_success",
        experiment.measure_success_rate("ranked.unseen", UNSEEN_OBJECTS, make_image_instruction_factory("photo")),
    )
    experiment.call("policy", UseRanking(None), Acknowledgment)


def _measure_practice(experiment: TabletopExperiment, steps: int, reward_source: RewardSource) -> Measurements:
    """Practice on one unseen object, specified only by a photo, from a policy with two demonstrations."""
    scene_object = UNSEEN_OBJECTS[0]
    name = f"few-{reward_source}"
    instruction = make_image_instruction_factory("photo")(scene_object, 0)
    cropped_names = [name for name, episode_crops in experiment.annotate_crops().items() if episode_crops]
    pretraining = experiment.pretrain_policy(name, cropped_names[:FEW_SHOT_DEMONSTRATION_COUNT], reward_source)
    initial_rate = experiment.measure_success_rate(f"{name}.before", [scene_object], lambda *_: instruction, 40)
    episodes = experiment.stages.episodes_by_series[name]
    start = StartCommand(instruction, "practice", name, EPISODE_STEPS)

    def generate_requests() -> Iterator[tuple[SceneSeed, StartCommand]]:
        while sum(episode.step_count for episode in episodes) < steps:
            yield SceneSeed(scene_object.task, seed := 2 * 10**6 + len(episodes)), replace(start, seed=seed)

    run = OpenRun(
        run=name,
        instruction=instruction,
        pretraining=pretraining,
        seed=0,
        episodes=[episode.episode for episode in episodes],
    )
    LockStepRunner(experiment.stages.event_loop).run_online_training(run, generate_requests(), episodes)
    yield (
        "success_after_practice",
        experiment.measure_success_rate(f"{name}.{steps}", [scene_object], lambda *_: instruction, 40),
        initial_rate,
    )


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=6000, help="of practice")
    parser.add_argument("--reward", choices=("rewind", "value", "both"), default="rewind", help="in practice")
    parser.add_argument("--results", type=Path, default=RESULTS_DIRECTORY)
    options = parser.parse_args()
    with start_tabletop(options.results) as experiment:
        measurements = [
            *_measure_generalization(experiment),
            *_measure_practice(experiment, options.steps, options.reward),
        ]
    for measurement in measurements:
        print_measurement(options.json, *measurement)


if __name__ == "__main__":
    main()
