"""Turns observations into action chunks, for any number of robots. It opens no socket."""

import itertools
import logging
import time
from collections.abc import Callable, Mapping
from functools import cached_property

import msgspec
import numpy as np
from msgspec.structs import replace

from etude_core.encoders.feature_cache import FeatureCache
from etude_core.encoders.frame_cache import FrameCache, preprocess_frames
from etude_core.encoders.runtime import Encoders
from etude_core.errors import EtudeError
from etude_core.nn.reachability_value import ReachabilityValue
from etude_core.noise import CorrelatedNoise
from etude_core.schema.robot_spec import RobotSpec
from etude_core.storage.episode_store import Episode
from etude_core.storage.workspace import Workspace
from etude_core.transport.frame_compression import decompress_frame
from etude_core.transport.messages import (
    ActionChunk,
    EndOfEpisode,
    FrameFeatures,
    Message,
    Observation,
    UsePolicy,
    UseRanking,
    UseReset,
)
from etude_policy.base_policies.action_cache import BaseActionCache
from etude_policy.base_policies.chunk_broker import BaseActionWindow, ChunkBroker
from etude_policy.inference.action_selection import Decision, get_playback_chunk
from etude_policy.inference.active_episode import ActiveEpisode, BasePolicyRuntime
from etude_policy.models.keypoint_detector import KeypointDetectorSpec
from etude_policy.models.observation_encoder import PerceptionInputs
from etude_policy.models.policy import Policy

BASE_WAIT_LATENCY_FRACTION = 0.5  # of the latency budget, for which a decision waits for the base's newest chunk
ANY_ROBOT = ""

logger = logging.getLogger(__name__)


def _get_for_robot[T](values_by_robot: Mapping[str, T], robot_name: str) -> T | None:
    return values_by_robot.get(robot_name, values_by_robot.get(ANY_ROBOT))


def _describe_mismatch(controller: Policy | Episode | None, robot: RobotSpec) -> str:
    """Return why `controller` cannot drive `robot`, or an empty string."""
    if controller is None:
        return "The policy server has no policy yet."
    expected = controller.header.spec if isinstance(controller, Episode) else controller.spec.robot
    differences = robot.describe_differences(expected)
    if not differences and isinstance(controller, Policy) and robot.chunk_ticks != expected.chunk_ticks:
        differences = f"chunk_ticks={robot.chunk_ticks}, expected {expected.chunk_ticks}"
    return differences and f"This policy was trained for another robot, and this one has {differences}; train it again."


def _get_detector_spec(controller: Policy | Episode | None) -> KeypointDetectorSpec | None:
    return controller.spec.observation_encoder.keypoint_detector if isinstance(controller, Policy) else None


class PolicyRunner:
    """`on_features` receives the frozen features of each observation, so that the reward need not encode it again."""

    def __init__(
        self,
        workspace: Workspace,
        device: str,
        thread_count: int = 1,
        on_features: Callable[[FrameFeatures], object] | None = None,
    ) -> None:
        self._workspace = workspace
        self._device = device
        self._thread_count = thread_count
        self._on_features = on_features
        self.policies: dict[str, Policy] = {}  # by robot, as are the next three
        self._rankers: dict[str, ReachabilityValue | None] = {}
        self._reset_controllers: dict[str, Policy | Episode] = {}
        self._active_episodes: dict[str, ActiveEpisode] = {}
        self._prefetched_features: dict[int, tuple[Observation, np.ndarray]] = {}  # by the observation's id
        self._base_runtimes: dict[bytes, BasePolicyRuntime] = {}  # a base stays loaded across policy versions

    @cached_property
    def encoders(self) -> Encoders:
        workspace = self._workspace
        return Encoders(workspace.get_encoder_spec(), workspace.cache_directory, self._device, self._thread_count)

    @cached_property
    def feature_cache(self) -> FeatureCache:
        return FeatureCache(self.encoders)

    def use_policy(self, request: UsePolicy) -> None:
        """Swap the policy. Calls do not overlap, so no chunk mixes two policies."""
        self.policies[request.robot] = self._load_policy(request.path)
        logger.info("Using policy %s for robot %r", request.path, request.robot)

    def use_reset(self, request: UseReset) -> None:
        """Select the policy, or the recorded motion, that drives reset episodes."""
        if request.policy:
            self._reset_controllers[request.robot] = self._load_policy(request.policy)
        else:
            self._reset_controllers[request.robot] = self._workspace.episodes.load(request.motion or "")

    def use_ranking(self, request: UseRanking) -> None:
        """Select the reachability value that ranks candidate chunks, or none."""
        self._rankers[request.robot] = None
        if request.reward:
            path = self._workspace.get_value_model_path(request.reward)
            self._rankers[request.robot] = ReachabilityValue.load(path, self.encoders.spec).to(self._device)

    def _load_policy(self, path: str) -> Policy:
        root = self._workspace.root
        if ".." in path or not (root / path).is_relative_to(root):
            raise EtudeError(f"The policy path {path!r} must lie inside the workspace.")
        policy = Policy.load(root / path, self.encoders.spec).to(self._device)
        self._get_base_runtime(policy)
        return policy

    def _get_base_runtime(self, policy: Policy) -> BasePolicyRuntime | None:
        """Load the policy's base and call it once, which warms it up and finds errors before the arm moves."""
        base = policy.spec.base
        robot = policy.spec.robot
        if base is None:
            return None
        if (key := msgspec.json.encode([base, robot])) not in self._base_runtimes:
            cache = BaseActionCache(self._workspace, base, robot, self._device)
            images = {camera.name: np.zeros((camera.height, camera.width, 3), np.uint8) for camera in robot.cameras}
            cache.frozen_policy.act(images, np.zeros(len(robot.state_names)), "ready")
            self._base_runtimes[key] = BasePolicyRuntime(cache, ChunkBroker(cache.frozen_policy.act))
        return self._base_runtimes[key]

    def _get_frame_size(self, robot_name: str) -> int | None:
        """Return the side in px to which the robot may resize frames, or None if a model needs them whole."""
        size_px = self.encoders.spec.size
        for controller in (_get_for_robot(one, robot_name) for one in (self.policies, self._reset_controllers)):
            detector = _get_detector_spec(controller)
            if (isinstance(controller, Policy) and controller.spec.base) or (detector and detector.crops):
                return None
            size_px = max(size_px, detector.image_size_px if detector else 0)
        return size_px

    def _decode_images(self, observation: Observation) -> Observation:
        cameras = observation.spec.cameras
        if observation.images.keys() != (expected := {camera.name for camera in cameras}):
            raise EtudeError(
                f"The observation has images of {sorted(observation.images)}; expected {sorted(expected)}."
            )
        size_px = self._get_frame_size(observation.robot)
        images = {camera.name: decompress_frame(observation.images[camera.name], camera, size_px) for camera in cameras}
        return replace(observation, images=images)

    def encode_pending_batch(self, messages: list[Message]) -> None:
        """Encode the frames of the observations among `messages`, which are about to be handled, as one batch."""
        observations = [one for one in messages if isinstance(one, Observation) and not one.is_resent]
        if len(observations) > 1:
            images = [list(self._decode_images(one).images.values()) for one in observations]
            features = self.encoders.encode_images([*itertools.chain(*images)])
            rows = np.split(features, np.cumsum([*map(len, images)])[:-1])
            self._prefetched_features = {id(pair[0]): pair for pair in zip(observations, rows, strict=True)}

    def handle_observation(self, observation: Observation) -> ActionChunk | None:
        """Encode `observation`, and return its chunk if it asks for one."""
        start_time = time.monotonic()
        prefetched = self._prefetched_features.pop(id(observation), None)
        episode = self._active_episodes.get(observation.robot)
        if episode and episode.first_observation.episode != observation.episode:
            episode = None
        if episode and observation.is_resent and episode.first_observation.step == observation.step:
            return None
        observation = self._decode_images(observation)
        controllers = self._reset_controllers if observation.purpose == "reset" else self.policies
        controller = _get_for_robot(controllers, observation.robot)
        mismatch = _describe_mismatch(controller, observation.spec)
        policy = controller if isinstance(controller, Policy) and not mismatch else None

        base_runtime = self._get_base_runtime(policy) if policy else None
        if base_runtime:
            base_runtime.chunk_broker.submit_observation(observation)  # it runs while the frames are encoded
        features = prefetched[1] if prefetched else self.encoders.encode_images(list(observation.images.values()))
        if episode is None or observation.is_resent:
            episode = self._active_episodes[observation.robot] = self._start_episode(observation, features)
        episode.base_runtime = base_runtime
        episode.observation_count += 1
        self._publish_features(episode, observation, features)
        base_window = self._wait_for_base(base_runtime, observation, start_time) if base_runtime else None
        inputs = self._make_inputs(policy, episode, observation, features, base_window) if policy else None
        if observation.is_recorded:
            self._record_observation(episode, observation, features, inputs)

        if observation.first_step is None:
            return None
        if mismatch:
            raise EtudeError(mismatch)
        if isinstance(controller, Episode):
            actions = get_playback_chunk(controller, observation)
        else:
            assert policy
            assert inputs
            if episode.policy is not policy:
                first = self._make_inputs(policy, episode, episode.first_observation, episode.first_features, None)
                episode.register_scene(policy, first)
            ranker = _get_for_robot(self._rankers, observation.robot)
            actions = Decision(
                policy, ranker, episode, observation, features, inputs, base_window
            ).select_action_chunk()
        return ActionChunk(
            generation=observation.generation,
            first_step=observation.first_step,
            actions=actions,
            policy_version=policy.spec.version if policy else 0,
            image_size_px=self._get_frame_size(observation.robot),
        )

    def _start_episode(self, observation: Observation, features: np.ndarray) -> ActiveEpisode:
        images = list(observation.images.values())
        return ActiveEpisode(
            first_observation=observation,
            first_features=features,
            object_positions=self.feature_cache.localizer.locate_objects(observation.instruction, images),
            noise_process=CorrelatedNoise(len(observation.pose), observation.seed),
        )

    def _publish_features(self, episode: ActiveEpisode, observation: Observation, features: np.ndarray) -> None:
        if self._on_features and observation.purpose != "reset":
            message = FrameFeatures(
                robot=observation.robot,
                episode=observation.episode,
                instruction=observation.instruction,
                features=features,
                step=observation.step,
                state=observation.state,
                object_positions=episode.object_positions,
            )
            self._on_features(message)

    @staticmethod
    def _wait_for_base(runtime: BasePolicyRuntime, observation: Observation, start_time: float) -> BaseActionWindow:
        latency_budget_s = observation.spec.lead_ticks / observation.spec.rate_hz
        timeout_s = BASE_WAIT_LATENCY_FRACTION * latency_budget_s - (time.monotonic() - start_time)
        return runtime.chunk_broker.get_action_window(observation, None if observation.is_blocking else timeout_s)

    def _make_inputs(
        self,
        policy: Policy,
        episode: ActiveEpisode,
        observation: Observation,
        features: np.ndarray,
        base_window: BaseActionWindow | None,
    ) -> PerceptionInputs:
        detector = _get_detector_spec(policy)
        visual = preprocess_frames(observation.images, detector.image_size_px, detector.crops) if detector else features
        return PerceptionInputs(
            task_digest=observation.instruction.task_digest,
            text_embedding=self.encoders.encode_text(observation.instruction.encoder_text),
            visual=visual[None],
            object_positions=episode.object_positions,
            base_actions=base_window.compute_base_action(policy.spec.robot.action_space)[None] if base_window else None,
        )

    @staticmethod
    def _record_observation(
        episode: ActiveEpisode, observation: Observation, features: np.ndarray, inputs: PerceptionInputs | None
    ) -> None:
        recording = episode.recording
        recording.steps.append(observation.step)
        recording.features.append(features)
        if inputs and inputs.visual.dtype == np.uint8 and observation.purpose == "practice":
            recording.frames.append(inputs.visual[0])
        if inputs and inputs.base_actions is not None:
            recording.base_actions.append(inputs.base_actions[0])

    def end_episode(self, message: EndOfEpisode) -> None:
        """Forget the robot's episode, and cache its inputs so that the learner trains on what the policy saw."""
        episode = self._active_episodes.pop(message.robot, None)
        if not episode or episode.first_observation.episode != message.episode or not episode.recording.steps:
            return
        name = message.episode
        recording = episode.recording
        steps = recording.steps
        self.feature_cache.put(name, steps, np.stack(recording.features))
        if episode.object_positions is not None and not steps[0]:
            instruction = episode.first_observation.instruction
            self.feature_cache.localizer.save_object_positions(name, instruction, episode.object_positions)
        if episode.base_runtime and len(recording.base_actions) == len(steps):
            episode.base_runtime.action_cache.put(name, steps, np.array(recording.base_actions))
        if (detector := _get_detector_spec(episode.policy)) and len(recording.frames) == len(steps):
            frame_cache = FrameCache(self._workspace.cache_directory, detector.image_size_px, detector.crops)
            frame_cache.put(name, steps, np.stack(recording.frames))

    def close(self) -> None:
        """Stop the base policies' threads and processes."""
        while self._base_runtimes:
            _, runtime = self._base_runtimes.popitem()
            runtime.chunk_broker.close()
            runtime.action_cache.frozen_policy.close()
