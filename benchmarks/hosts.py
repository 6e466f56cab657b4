"""Practice on the Koch emulator with the models in another network namespace, over a clean link and then a bad one."""

import itertools
import random
import time
from collections.abc import Callable

import numpy as np
import zmq
from msgspec.structs import replace

from benchmarks.common.remote_host_setup import RemoteHostSetup, start_remote_host_setup
from benchmarks.common.reporting import Measurements, make_argument_parser, print_measurement
from etude.training.runs import TrainingRun
from etude_core.storage.episode_store import Episode
from etude_core.transport.codec import Codec
from etude_core.transport.messages import Hello
from etude_core.transport.pairing import HOST_SERVICES, Pairing
from etude_core.transport.sockets import Client
from tests.support.cli_driver import CliDriver
from tests.support.scripted_operator import ScriptedOperator

EPISODE_DURATION_S = 6.0
MAX_ROUND_TRIP_DELAY_S = 0.5
LOSS_PROBABILITY = 0.01  # per packet, in each direction
SLOW_LINK_LATENCY_MS = 800


def _run_practice(setup: RemoteHostSetup, duration_s: float, on_poll: Callable[[], None]) -> list[Episode]:
    initial_episode_count = len(setup.robot_workspace.episodes.list_summaries())
    with CliDriver(setup.robot_workspace.root, "practice") as operator:
        scripted_operator = ScriptedOperator(operator)
        scripted_operator.advance_to_policy_control()
        deadline = time.monotonic() + duration_s
        while (start_time := time.monotonic()) < deadline:
            while time.monotonic() < start_time + EPISODE_DURATION_S:
                on_poll()
                scripted_operator.advance_to_policy_control()
                time.sleep(0.25)
            scripted_operator.label_episode("f")
            scripted_operator.advance_to_policy_control()
    return [
        setup.robot_workspace.episodes.load(summary.episode)
        for summary in setup.robot_workspace.episodes.list_summaries()[initial_episode_count:]
    ]


def _summarize_ticks(link_name: str, episodes: list[Episode]) -> Measurements:
    ticks = [tick for episode in episodes for tick in episode.ticks]
    lateness_s = np.array([tick.lateness_s for tick in ticks])
    sources = [tick.motion.source for tick in ticks if tick.motion]
    yield f"{link_name}_ticks_within_2_ms", float((lateness_s < 0.002).mean())
    yield f"{link_name}_lateness_p99_ms", 1000 * float(np.quantile(lateness_s, 0.99))
    yield f"{link_name}_steps_past_the_limit", sum(map(count_speed_limit_violations, episodes))
    yield f"{link_name}_steps_by_the_policy", sources.count("policy") / len(sources)
    yield f"{link_name}_holds", sum(tick.mode == "holding" for tick in ticks)


def count_speed_limit_violations(episode: Episode) -> int:
    """Count consecutive sent actions that differ by more than the speed limit, including across chunk boundaries."""
    spec = episode.header.spec
    ticks = episode.ticks
    pairs = [
        (a.motion.sent_action, b.motion.sent_action) for a, b in itertools.pairwise(ticks) if a.motion and b.motion
    ]
    return sum(
        bool((abs(np.subtract(a, b)) > spec.max_chunk_displacement / spec.chunk_ticks + 1e-6).any()) for a, b in pairs
    )


def _measure_weight_delays(setup: RemoteHostSetup, episodes: list[Episode]) -> list[float]:
    """Return the seconds from each policy version's file to its first chunk, for versions that arrived mid-episode."""
    run = TrainingRun.load(setup.robot_workspace, None)
    delays = []
    for episode in episodes:
        arrivals = [
            (chunk.policy_version, tick.inputs.time) for tick in episode.ticks for chunk in tick.inputs.scheduled_chunks
        ]
        for version, arrival_time in dict(reversed(arrivals)).items():
            if version != arrivals[0][0]:
                write_time = (setup.host.root / run.get_version_path(version)).stat().st_mtime
                delays.append(episode.header.start_time + arrival_time - episode.ticks[0].inputs.time - write_time)
    return delays


def _count_unauthenticated_replies(pairing: Pairing) -> int:
    """Contact each service of the benchmark's host with no key, and with its public key but a wrong secret key."""
    sockets = []
    for url in map(pairing.host_address.get_url, HOST_SERVICES):
        sockets.append(Client(url, replace(pairing, secret=random.randbytes(32))).socket)
        sockets.append(zmq.Context.instance().socket(zmq.DEALER))
        sockets[-1].connect(url)
    for socket in sockets:
        socket.send_multipart(Codec().encode(1, Hello()))
    time.sleep(2)
    reply_count = len(zmq.select(sockets, [], [], 0)[0])
    for socket in sockets:
        socket.close(linger=0)
    return reply_count


def measure_links(setup: RemoteHostSetup, duration_s: float) -> Measurements:
    """Measure `duration_s` of practice over a clean link, and as much over a link with delay and loss."""
    pairing = Pairing.load(setup.robot_workspace.root)
    assert pairing
    yield "answers_without_the_key", _count_unauthenticated_replies(pairing)
    yield from _summarize_ticks("clean", episodes := _run_practice(setup, duration_s, lambda: None))
    yield "weights_acting_worst_ms", 1000 * max(_measure_weight_delays(setup, episodes))

    rig_config_path = setup.robot_workspace.rig_config_path
    rng = random.Random(0)
    lines = [line for line in rig_config_path.read_text().splitlines() if not line.startswith("policy_latency_ms")]
    rig_config_path.write_text("\n".join([f"policy_latency_ms = {SLOW_LINK_LATENCY_MS}", *lines]))

    def degrade_network() -> None:
        setup.network.round_trip_delay_s = rng.uniform(0, MAX_ROUND_TRIP_DELAY_S)
        setup.network.loss_probability = LOSS_PROBABILITY

    yield from _summarize_ticks("bad", _run_practice(setup, duration_s, degrade_network))


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of practice over each link")
    options = parser.parse_args()
    with start_remote_host_setup((320, 240)) as setup:
        for measurement in measure_links(setup, options.seconds):
            print_measurement(options.json, *measurement)


if __name__ == "__main__":
    main()
