"""Base policies and the flow head, improved by practice in simulation; and Etude's policy, served and exported.

Each part keeps its workspace in the results directory, and resumes from it.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

from benchmarks.common.reporting import Measurements, make_argument_parser, print_measurement
from etude.demo.config import DemoConfig, DemoOptions
from etude.demo.stages import DemoStages, start_simulation
from etude.training.runs import TrainingRun
from etude.ui.state import UiState, compute_success_rate
from etude_core.metaworld_tasks import TASK_INSTRUCTIONS
from etude_core.schema.instruction import Instruction
from etude_core.storage.episode_store import Episode
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import Acknowledgment, UsePolicy
from examples.plugins import toy_plugins
from tests.support.cli_driver import CliDriver, run_etude
from tests.support.toy_workspace import make_toy_workspace, run_evaluation_episode

BASELINES_DIRECTORY = Path(__file__).parent / "baselines"
TASK = "door-lock"
DEMONSTRATION_COUNT = 10
ACT_TRAINING_FLAGS = (
    "--policy.type=act --policy.device=cpu --policy.push_to_hub=false --policy.pretrained_backbone_weights=null "
    "--policy.chunk_size=40 --policy.n_action_steps=40 --policy.dim_model=128 --policy.n_heads=4 "
    "--policy.dim_feedforward=256 --policy.n_encoder_layers=2 --policy.n_vae_encoder_layers=1 "
    "--policy.optimizer_lr=3e-4 --policy.optimizer_lr_backbone=1e-4 --policy.optimizer_fused=true "
    "--batch_size=8 --num_workers=0 --steps=1000 --seed=0 --dataset.repo_id=local/act"
)


@contextlib.contextmanager
def _start_stages(workspace: Workspace, options: Namespace) -> Iterator[DemoStages]:
    config = DemoConfig(evaluation_episode_count=options.episodes)
    with (
        contextlib.redirect_stdout(sys.stderr),
        start_simulation(
            config=config, workspace=workspace, device="cpu", ui_state=UiState(TASK), as_json=False
        ) as stages,
    ):
        yield stages


def _prepare_workspace(name: str, options: Namespace) -> Workspace:
    """Return the workspace `name`, with the same demonstrations as every other."""
    if not (workspace := Workspace(options.results / name)).episodes.list_summaries()[DEMONSTRATION_COUNT - 1 :]:
        with _start_stages(workspace, options) as stages:
            stages.collect_demonstrations(TASK, DEMONSTRATION_COUNT)
    return workspace


def _train_act_checkpoint(options: Namespace) -> str:
    output_directory = options.results / "act"
    dataset = options.results / "act-data"
    if not (output_directory / "checkpoints").exists():
        if not dataset.exists():
            workspace = _prepare_workspace("lerobot", options)
            run_etude(workspace.root, "export", str(dataset), "--only", "demonstration", "--width", "64")
        trainer = [options.lerobot_python, "-m", "lerobot.scripts.lerobot_train", *ACT_TRAINING_FLAGS.split()]
        subprocess.check_call(
            [*trainer, f"--dataset.root={dataset}", f"--output_dir={output_directory}"], stdout=sys.stderr
        )
    return str(output_directory / "checkpoints" / "last" / "pretrained_model")


def _measure_practice(name: str, workspace: Workspace, options: Namespace, *train_flags: str) -> Measurements:
    run_etude(workspace.root, "train", "--device", "cpu", *train_flags)
    run = TrainingRun.load(workspace, None)
    demo_options = DemoOptions(
        task=TASK,
        instruction=Instruction.parse(TASK_INSTRUCTIONS[TASK]),
        steps=options.steps,
        seed=options.seed,
        reward_source="rewind",
        device="cpu",
    )
    with _start_stages(workspace, options) as stages:
        stages.event_loop.clients.call("policy", UsePolicy(run.require_version_path(0)), Acknowledgment)
        before = stages.evaluate_policy(demo_options, "before", 0)
        practice = stages.run_online_training(demo_options, run.pretrain_request)
        after = stages.evaluate_policy(demo_options, "after", options.steps)
    for stage_name, episodes in (("before", before), ("during", practice), ("after", after)):
        yield f"{name}_success_{stage_name}", compute_success_rate(episodes) or 0.0
    yield f"{name}_steps", sum(episode.step_count for episode in practice)


def _load_observations(episode: Episode) -> tuple[np.ndarray, np.ndarray]:
    observations = list(episode.iter_observations())
    return np.array([images["corner"] for _, images in observations]), np.array(
        [tick.observed_state for tick, _ in observations]
    )


def _compute_baseline_actions(episode: Episode, *command: str | Path) -> np.ndarray:
    images, states = _load_observations(episode)
    with tempfile.TemporaryDirectory() as directory:
        np.savez(file := Path(directory, "seen.npz"), images=images, states=states)
        subprocess.check_call([*command, file], stdout=sys.stderr)
        return np.load(file)["actions"]


def _request_served_actions(workspace: Workspace, episode: Episode, options: Namespace) -> np.ndarray:
    """Return the pretrained policy's chunk for each observation of `episode`, as openpi's client receives it."""
    key = os.urandom(8).hex()
    with CliDriver(
        workspace.root, "serve", "policy", "--port", "0", "--version", "0", environment={"OPENPI_API_KEY": key}
    ) as server:
        port = server.wait_for_event("serving")["url"].rpartition(":")[2]
        return _compute_baseline_actions(
            episode, options.openpi_python, "-P", BASELINES_DIRECTORY / "openpi_client_main.py", port, key
        )


def _load_first_episode(workspace: Workspace) -> Episode:
    return workspace.episodes.load(workspace.episodes.list_summaries()[0].episode)


def measure_lerobot_base(options: Namespace) -> Measurements:
    """Train a residual on an ACT checkpoint, and compare the base's actions with LeRobot's own inference."""
    workspace = _prepare_workspace("lerobot", options)
    checkpoint = _train_act_checkpoint(options)
    yield from _measure_practice(
        "lerobot", workspace, options, "--base", checkpoint, "--python", options.lerobot_python
    )
    served_actions = _request_served_actions(workspace, episode := _load_first_episode(workspace), options)
    lerobot_actions = _compute_baseline_actions(
        episode, options.lerobot_python, "-P", BASELINES_DIRECTORY / "lerobot_policy.py", "act", checkpoint
    )
    yield (
        "lerobot_action_difference",
        float(np.abs(served_actions - lerobot_actions[:, : served_actions.shape[1]].clip(-1, 1)).max()),
    )


def measure_openpi_base(options: Namespace) -> Measurements:
    """Train a residual on the same checkpoint behind openpi's websocket server."""
    workspace = _prepare_workspace("openpi", options)
    checkpoint = _train_act_checkpoint(options)
    socket.create_server(("127.0.0.1", options.port)).close()  # raises if the port is in use
    command = [
        options.lerobot_python,
        "-P",
        BASELINES_DIRECTORY / "lerobot_policy.py",
        "serve",
        checkpoint,
        options.openpi,
        str(options.port),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"OMP_NUM_THREADS": "1"}) as server:
        try:
            assert server.stdout and b"ready\n" in server.stdout  # noqa: PT018
            yield from _measure_practice("openpi", workspace, options, "--base", f"ws://127.0.0.1:{options.port}")
        finally:
            server.terminate()


def measure_flow_head(options: Namespace) -> Measurements:
    """Train a residual on the flow head."""
    yield from _measure_practice("flow", _prepare_workspace("flow", options), options, "--head", "flow")


def measure_dsrl(options: Namespace) -> Measurements:
    """Train the flow head by steering its noise."""
    yield from _measure_practice("dsrl", _prepare_workspace("dsrl", options), options, "--head", "dsrl")


def measure_onnx_export(options: Namespace) -> Measurements:
    """Compare the exported model's actions with those of `etude serve policy`."""
    workspace = _prepare_workspace("flow", options)
    run_etude(workspace.root, "train", "--device", "cpu", "--head", "flow")
    episode = workspace.episodes.load(workspace.episodes.list_summaries()[-1].episode)
    with tempfile.TemporaryDirectory() as directory:
        run_etude(workspace.root, "export", str(file := Path(directory, "policy.onnx")), "--version", "0")
        yield "onnx_mb", file.stat().st_size / 1e6
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    images, states = _load_observations(episode)
    resized = [cv2.resize(image, (112, 112), interpolation=cv2.INTER_AREA) for image in images]
    exported = [
        session.run(None, {"first.corner": resized[0], "image.corner": image, "state": state, "pose": state})[0]
        for image, state in zip(resized, states.astype(np.float32), strict=True)
    ]
    yield "onnx_action_difference", float(np.abs(_request_served_actions(workspace, episode, options) - exported).max())


def measure_slow_base(options: Namespace) -> Measurements:
    """Drive an arm around a circle in real time, with a base policy that takes 300 ms per chunk."""
    with tempfile.TemporaryDirectory() as directory:
        workspace = make_toy_workspace(Path(directory))
        run_etude(workspace.root, "train", "--updates", "100", "--base", f"{toy_plugins.__file__}:SlowPolicy")
        episode = run_evaluation_episode(450, workspace)
    relative_speeds = np.linalg.norm(np.diff(episode.sent_actions, axis=0), axis=1) / (
        toy_plugins.RADIUS * toy_plugins.ANGULAR_SPEED_RAD_S / 30
    )
    moving_speeds = relative_speeds[(first_moving_tick := int(np.argmax(relative_speeds > 0.1))) : -1]
    yield "slow_seconds_before_moving", first_moving_tick / 30
    yield "slow_ticks", len(moving_speeds)
    yield "slow_ticks_standing", int((moving_speeds < 0.1).sum())
    yield "slow_least_speed_over_the_bases", float(moving_speeds.min())
    yield "slow_most_speed_over_the_bases", float(moving_speeds.max())


def main() -> None:
    parts = {
        "lerobot": measure_lerobot_base,
        "openpi": measure_openpi_base,
        "flow": measure_flow_head,
        "dsrl": measure_dsrl,
        "onnx": measure_onnx_export,
        "slow": measure_slow_base,
    }
    parser = make_argument_parser(__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--lerobot-python", default="python", help="with lerobot[training] 0.7 and msgpack")
    parser.add_argument("--openpi-python", default="python", help="a Python with openpi-client")
    parser.add_argument("--openpi", default="openpi", help="a checkout of openpi, for its server")
    parser.add_argument("--port", type=int, default=18000, help="for that server")
    parser.add_argument("--results", type=lambda text: Path(text).resolve(), default="benchmark-results")
    parser.add_argument("--steps", type=int, default=20_000, help="of practice")
    parser.add_argument("--episodes", type=int, default=50, help="of each evaluation")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.parts or parts:
        for measurement in parts[name](options):
            print_measurement(options.json, *measurement)


if __name__ == "__main__":
    main()
