"""Every message between Etude's processes. Raise `PROTOCOL` with any change that an older peer would misread."""

from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from etude_core.config.training_config import TrainingConfig
from etude_core.schema.base_policy_spec import BasePolicySpec, PolicyHead
from etude_core.schema.episode_records import Command, ControlMode, EpisodePurpose, EpisodeSummary
from etude_core.schema.instruction import Instruction
from etude_core.schema.robot_spec import Name, PositiveInt, RobotSpec, Vector

PROTOCOL = b"etude/2"
ServiceRole = Literal["robot", "policy", "reward", "learner"]
SuccessPrediction = Literal["success", "failure", "unsure"]
RewardSource = Literal["rewind", "value", "both"]  # which of a reward's two models predicts the progress
MIN_LABELS = 30  # labeled episodes needed to validate a success detector


# Any service


class Hello(Struct, frozen=True, tag=True):
    """Check that a service is up. Answered with `Ready`."""


class Ready(Struct, frozen=True, tag=True):
    """A service's compute device and, from the robot, its spec."""

    device: str
    robot: RobotSpec | None = None


class Acknowledgment(Struct, frozen=True, tag=True):
    """The reply to a request that succeeded and has no result."""


class ErrorReply(Struct, frozen=True, tag=True):
    """The reply to a request that failed. `reason` is shown to the operator."""

    reason: str


# The robot, in addition to `Command`


class Heartbeat(Struct, frozen=True, tag=True):
    """Sent periodically by the console. On a real-time clock, the arm holds when heartbeats stop."""


class Jog(Struct, frozen=True, tag=True):
    """One short jog along an axis, for keyboard teleoperation."""

    axis: str
    direction: Literal[-1, 1]


class DisableTorque(Struct, frozen=True, tag=True):
    """Disable the torque permanently. Rejected unless the arm is parked."""


# The policy server. A console on another host sets `robot`; if it is empty, the request applies to any robot.


class LoadEncoders(Struct, frozen=True, tag=True):
    """Load the frozen encoders. Answered with `Ready`, which names their device."""


class UsePolicy(Struct, frozen=True, tag=True):
    """Select the policy that answers observations."""

    path: str  # of a policy file, relative to the workspace root
    robot: str = ""


class UseRanking(Struct, frozen=True, tag=True):
    """Rank the policy's candidate chunks with the reachability value of `reward`. None disables ranking."""

    reward: Name | None
    robot: str = ""


class WarmUpInstruction(Struct, frozen=True, tag=True):
    """Load what `instruction` needs, which would otherwise delay its first chunk."""

    instruction: Instruction


class AnnotateCrops(Struct, frozen=True, tag=True):
    """Replace the object phrases of an episode's instruction with crops. Answered with `CropAnnotation`."""

    episode: Name
    detector: str  # a repository on the Hugging Face hub, or a directory


class Crop(Struct, frozen=True):
    """The detection that one object phrase was replaced with."""

    phrase: str
    camera: str
    box: list[int]  # px: left, top, right and bottom
    score: float


class CropAnnotation(Struct, frozen=True, tag=True):
    """The annotated instruction and its crops."""

    instruction: Instruction | None  # None if no phrase was replaced
    crops: list[Crop]


class UseReset(Struct, frozen=True, tag=True):
    """Select what drives episodes whose purpose is `reset`: a `policy` path, or a `motion` episode to replay."""

    policy: str | None = None
    motion: Name | None = None
    robot: str = ""


class ExportPolicy(Struct, frozen=True, tag=True):
    """Write the selected policy as ONNX. Answered with `ExportResult`."""

    instruction: Instruction


class ExportResult(Struct, frozen=True, tag=True):
    """The location of an exported policy."""

    path: str  # in the cache directory, relative to the workspace root


class Observation(Struct, frozen=True, tag=True):
    """One observation. Answered with an `ActionChunk` if `first_step` is set, and otherwise only encoded."""

    robot: Name
    episode: Name
    spec: RobotSpec
    instruction: Instruction
    purpose: EpisodePurpose
    seed: int
    step: int
    images: dict[str, np.ndarray]  # by camera: RGB uint8 [height, width, 3], or the output of `compress_frame`
    state: Vector
    pose: Vector  # the pose that the already scheduled actions reach at `first_step`
    generation: int
    first_step: int | None
    is_blocking: bool = False  # whether the robot's clock is paused until the reply
    is_resent: bool = False  # the episode's first observation, sent again
    is_recorded: bool = True  # if False, the server keeps nothing of this episode for the learner


class ActionChunk(Struct, frozen=True, tag=True):
    """The actions to execute from `first_step` on. The robot drops a chunk whose `generation` is stale."""

    generation: int
    first_step: int
    actions: np.ndarray  # [ticks, axes], in the robot's action space
    policy_version: int
    image_size_px: int | None = None  # the robot may resize later frames to a square of this size


class EncodeEpisodes(Struct, frozen=True, tag=True):
    """Cache these episodes' features. `TrainingProgress` events count the completed episodes."""

    episodes: list[Name]
    ray: str | None = None  # the address of a cluster that shares the workspace directory


class EndOfEpisode(Struct, frozen=True, tag=True):
    """Marks the end of a live episode. Answered once its features are in the cache."""

    robot: Name
    episode: Name


# The reward server


class Demonstrations(Struct, frozen=True):
    """The training set of a reward or a policy. It is stored, and hashed into model names."""

    episodes: list[Name]
    # Keyed by `Instruction.encoder_text`.
    paraphrases: dict[str, list[str]] = msgspec.field(default_factory=dict, name="rewordings")
    # Instructions that no demonstration performs.
    negative_instructions: list[str] = msgspec.field(default_factory=list, name="negatives")
    # Episodes of random actions, which train only the reward.
    random_episodes: list[Name] = msgspec.field(default_factory=list, name="wanderings")
    # Other robots' demonstrations, which train only the reward.
    other_robot_episodes: list[Name] = msgspec.field(default_factory=list, name="others")

    def get_instruction_texts(self, instruction: Instruction) -> list[str]:
        """Return the encoder text of `instruction`, followed by its paraphrases."""
        return [instruction.encoder_text, *self.paraphrases.get(instruction.encoder_text, [])]


class TrainReward(Struct, frozen=True, tag="TrainReward"):
    """Train a reward. Its JSON encoding is hashed into model names, so its tag and its fields must not change."""

    model: Name
    demonstrations: Demonstrations
    steps: PositiveInt
    reward_source: RewardSource = msgspec.field(default="rewind", name="pays")


class UseReward(Struct, frozen=True, tag=True):
    """Select the model that scores `FrameFeatures`, and subscribe the sender to `ProgressEvent`."""

    model: Name
    robot: str = ""


class FrameFeatures(Struct, frozen=True, tag=True):
    """The features of one live frame per camera. It has no reply: its score is published as a `ProgressEvent`."""

    robot: Name
    episode: Name
    instruction: Instruction
    features: np.ndarray  # [cameras, features]
    step: int
    state: Vector
    object_positions: np.ndarray | None = None  # [instruction images, cameras, 2]


class FitDetector(Struct, frozen=True, tag=True):
    """Fit a success detector. Answered with `DetectorValidation`.

    If the detector is validated, each later `ProgressEvent` carries its prediction.
    """

    episodes: list[Name]  # of one task, labeled by the operator
    robot: str = ""


class DetectorValidation(Struct, frozen=True, tag=True):
    """The cross-validation result of a success detector."""

    success_count: int
    failure_count: int
    coverage: float  # the fraction of held-out episodes that get a prediction, all of which are correct
    is_validated: bool


class ScoreEpisode(Struct, frozen=True, tag=True):
    """Score a stored episode. Answered with `EpisodeScores`."""

    model: Name
    episode: Name
    instruction: Instruction | None = None  # overrides the episode's own


class EpisodeScores(Struct, frozen=True, tag=True):
    """The predicted progress of a stored episode."""

    progress: np.ndarray  # [observed ticks], in [0, 1]


# The learner


class Pretrain(Struct, frozen=True, tag="Pretrain"):
    """Stored in `models/trained.json` and `runs/DIGEST.json`, so its tag and its field names must not change."""

    model: Name
    reward: Name | None  # None learns from success labels alone
    demonstrations: Demonstrations
    steps: PositiveInt
    base: BasePolicySpec | None = None  # a frozen external policy to train a residual for
    head: PolicyHead = "direct"  # of Etude's own policy, if there is no base
    config: TrainingConfig | None = None  # None, as stored in format 1, selects the defaults of the layout encoder


class EvaluatePolicy(Struct, frozen=True, tag=True):
    """Cross-validate a finished pretraining on its demonstrations. Answered with `PolicyReport`."""

    pretraining: Pretrain


class HeldOutErrors(Struct, frozen=True):
    """Mean absolute errors of the predicted velocity, as fractions of the maximum speed."""

    episode_count: int
    policy: float
    other_frames: float  # of the same policy, given the frames of another demonstration
    mean_action: float  # of a baseline that always predicts the mean action


class PolicyReport(Struct, frozen=True, tag=True):
    """The cross-validation result of a pretrained policy."""

    errors: HeldOutErrors | None  # None with too few demonstrations to hold any out
    keypoint_counts: dict[str, int]  # by camera, summed over the tasks; empty with the layout encoder
    attention_png: bytes  # demonstration frames, with a marker on each point that the policy locates


class OpenRun(Struct, frozen=True, tag=True):
    """Start or resume online training, and add `episodes` to its replay. Answered with `PolicyUpdate`.

    Several robots may share a run.
    """

    run: Name
    instruction: Instruction
    pretraining: Pretrain
    seed: int
    episodes: list[Name]
    keep_versions: bool = False
    restart_from: int | None = None  # a stored version, whose actor replaces the current one
    robot: str = ""
    config: TrainingConfig | None = None  # None selects that of `pretraining`


class TrainOnEpisode(Struct, frozen=True, tag=True):
    """Add an episode to the replay and run its updates, at most once. Answered with `PolicyUpdate`."""

    episode: Name
    robot: str = ""


class PolicyUpdate(Struct, frozen=True, tag=True):
    """The latest policy version of a run."""

    policy_path: str  # a path for `UsePolicy`
    version: int
    update_count: int
    metrics: dict[str, float] = {}  # of the latest episode's updates, such as `critic_loss`
    warnings: list[str] = []  # of damaged files that the learner has recovered from or skipped


# A host's sync server

FileOffset = Annotated[int, Meta(ge=0, lt=2**40)]


class HealthRequest(Struct, frozen=True, tag=True):
    """Query the host's services. Answered with `HealthReport`."""


class ServiceHealth(Struct, frozen=True):
    """The state of one service process. Only a console sets `unreachable`, for a host that does not answer."""

    state: Literal["running", "exited", "paused", "unreachable"]
    memory_bytes: int = 0  # resident, while it is running


class HealthReport(Struct, frozen=True, tag=True):
    """The state of each service process, and how often each was restarted."""

    services: dict[ServiceRole, ServiceHealth]
    restart_counts: dict[ServiceRole, int]


class ManifestRequest(Struct, frozen=True, tag=True):
    """List the host's files. Answered with `Manifest`, which has only the newest models unless `include_all`."""

    include_all: bool


class Manifest(Struct, frozen=True, tag=True):
    """Paths relative to the workspace root. The dictionaries give each file's CRC-32."""

    models: list[str]
    metadata_files: dict[str, int] = {}
    summaries: dict[str, int] = {}


class FileChunkRequest(Struct, frozen=True, tag=True):
    """Read a file from byte `offset`. Answered with a `FileChunk`."""

    path: str
    offset: FileOffset


class FileChunk(Struct, frozen=True, tag=True):
    """The bytes of a file from `offset`, as uint8 [bytes]."""

    path: str
    offset: FileOffset
    data: np.ndarray
    checksum: str | None  # the SHA-256 of the whole file, set only on its last chunk


# Events, whose delivery is not guaranteed


class RobotStatus(Struct, frozen=True, tag=True):
    """The robot's periodic status, with preview images by camera."""

    robot: Name
    mode: ControlMode
    stop_reason: str
    step: int
    state: Vector
    lateness_s: float  # the largest tick delay since the previous status
    images: dict[str, np.ndarray]
    clearable: bool = False  # the arm has latched a fault, and waits for `ModeCommand("clear")`


class ProgressEvent(Struct, frozen=True, tag=True):
    """The reward's score of one live frame: progress in [0, 1], and the success detector's prediction if any."""

    robot: Name
    episode: Name
    progress: float
    step: int
    prediction: SuccessPrediction | None
    warning: str = ""


class TrainingProgress(Struct, frozen=True, tag=True):
    """The number of steps that a long request has completed."""

    step_count: int


Message = (
    Hello
    | Ready
    | Acknowledgment
    | ErrorReply
    | Command
    | Heartbeat
    | Jog
    | DisableTorque
    | EpisodeSummary
    | LoadEncoders
    | UsePolicy
    | UseRanking
    | WarmUpInstruction
    | AnnotateCrops
    | CropAnnotation
    | UseReset
    | ExportPolicy
    | ExportResult
    | Observation
    | ActionChunk
    | EncodeEpisodes
    | EndOfEpisode
    | TrainReward
    | UseReward
    | FrameFeatures
    | FitDetector
    | DetectorValidation
    | ScoreEpisode
    | EpisodeScores
    | Pretrain
    | EvaluatePolicy
    | PolicyReport
    | OpenRun
    | TrainOnEpisode
    | PolicyUpdate
    | HealthRequest
    | HealthReport
    | ManifestRequest
    | Manifest
    | FileChunkRequest
    | FileChunk
    | RobotStatus
    | ProgressEvent
    | TrainingProgress
)
# Requests that set state in a service, and are sent again after it restarts.
STATEFUL_REQUESTS = (LoadEncoders, UsePolicy, UseRanking, WarmUpInstruction, UseReset, UseReward, FitDetector, OpenRun)
