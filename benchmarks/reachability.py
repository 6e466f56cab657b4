"""The reachability value: on held-out tabletop episodes, and on a chain whose true distances are known."""

from pathlib import Path

import numpy as np

from benchmarks.common.reporting import Measurements
from benchmarks.environments.tabletop.objects import SEEN_OBJECTS, UNSEEN_OBJECTS, SceneObject, sample_object_poses
from benchmarks.instructions import (
    InstructionFactory,
    TabletopExperiment,
    make_image_instruction_factory,
    make_text_instruction,
    start_tabletop,
)
from etude_core.encoders.feature_cache import FeatureCache
from etude_core.encoders.runtime import Encoders
from etude_core.schema.episode_records import EpisodeSummary, SceneSeed
from etude_core.schema.instruction import Instruction
from etude_reward.models.combined_reward import CombinedReward
from etude_reward.training.pipeline import load_reward_inputs
from tests.support.reachability_chain import estimate_chain_distances

HELD_OUT_SEEDS = range(3 * 10**6, 3 * 10**6 + 30)
UNRELATED_INSTRUCTION = Instruction.parse("open the drawer")


def _measure_instruction_ranking(
    experiment: TabletopExperiment, name: str, scene_objects: list[SceneObject], make_instruction: InstructionFactory
) -> Measurements:
    """Compare values under the correct instruction with those for the three other objects on the same table."""
    workspace = experiment.workspace
    reward = str(experiment.pretrain_on_images().reward)
    cache = FeatureCache(Encoders(workspace.get_encoder_spec(), workspace.cache_directory, "cpu"))
    model = CombinedReward.load(workspace, reward, cache.encoders.spec, "cpu")

    def compute_values(summary: EpisodeSummary, instruction: Instruction) -> np.ndarray:
        return np.array(
            model.compute_values(load_reward_inputs(workspace.episodes.load(summary.episode), instruction, cache))
        )

    def compute_warning_rate(traces: list[np.ndarray]) -> float:
        return float(
            np.mean([any(model.get_warning(trace[: end + 1]) for end in range(len(trace))) for trace in traces])
        )

    demonstrations = experiment.run_episodes(
        f"held-out.{scene_objects[0].task}", "demonstration", scene_objects, make_text_instruction, HELD_OUT_SEEDS
    )
    correct_traces = []
    wrong_traces = []
    unrelated_traces = []
    for summary in (episode for episode in demonstrations if episode.outcome == "success"):
        scene_seed = summary.scene_seed or SceneSeed("", 0)
        correct_values, *other_values = (
            compute_values(summary, make_instruction(scene_object, scene_seed.seed))
            for scene_object, _ in sample_object_poses(scene_seed)
        )
        correct_traces += [correct_values] * len(other_values)
        wrong_traces += other_values
        unrelated_traces.append(compute_values(summary, UNRELATED_INSTRUCTION))
    yield (
        name,
        float(
            np.mean(
                [
                    correct_values.mean() > wrong_values.mean()
                    for correct_values, wrong_values in zip(correct_traces, wrong_traces, strict=True)
                ]
            )
        ),
    )
    for kind, traces in (("right", correct_traces), ("wrong", wrong_traces), ("foreign", unrelated_traces)):
        yield f"{name}_warned_when_{kind}", compute_warning_rate(traces)


def measure_reachability(results: Path) -> Measurements:
    """Run both measurements. `results` is the workspace of `benchmarks.instructions`."""
    estimated, expected = estimate_chain_distances()
    yield "chain_error_steps", float(abs(estimated - expected).mean())
    with start_tabletop(results) as experiment:
        yield from _measure_instruction_ranking(
            experiment, "reachability_right_instruction", UNSEEN_OBJECTS, make_image_instruction_factory("photo")
        )
        yield from _measure_instruction_ranking(
            experiment, "reachability_right_sentence", SEEN_OBJECTS, make_text_instruction
        )
