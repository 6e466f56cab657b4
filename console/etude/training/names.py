"""Formats and parses the names of models and of episode series. Both are stored, so their formats must not change."""

import hashlib
import re
from dataclasses import dataclass
from typing import Literal, Self, get_args

import msgspec

from etude_core.transport.messages import RewardSource

ModelKind = Literal["reward", "policy"]
SeriesKind = Literal["demonstrations", "practice", "eval"]

_MODEL_PATTERN = re.compile(r"(reward|policy)-([0-9a-f]{8})(?:-(\w+))?")
_TASK_SERIES_PATTERN = re.compile(r"(demonstrations|practice)\.([0-9a-f]+)")
_EVALUATION_SERIES_PATTERN = re.compile(r"eval\.([^.-]+)-([^.]+)\.([^.]+)\.v(\d+)")


@dataclass(frozen=True)
class ModelName:
    """`policy-DIGEST` or `reward-DIGEST-SOURCE`."""

    kind: ModelKind
    digest: str
    reward_source: RewardSource | None = None

    @classmethod
    def from_inputs(cls, kind: ModelKind, *inputs: object, reward_source: RewardSource | None = None) -> Self:
        """Hash the JSON encoding of `inputs`.

        Equal inputs give equal names, so a finished model is reused and an interrupted one resumes.
        """
        return cls(kind, hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()[:8], reward_source)

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """Parse `name`. Return None if it has another format, as the names of the demo's models do."""
        if not (match := _MODEL_PATTERN.fullmatch(name)):
            return None
        return cls("reward" if match[1] == "reward" else "policy", match[2], parse_reward_source(match[3] or ""))

    def __str__(self) -> str:
        return "-".join(filter(None, (self.kind, self.digest, self.reward_source)))


def parse_reward_source(text: str) -> RewardSource | None:
    """Return the reward source that `text` names in any letter case, or None."""
    return next((source for source in get_args(RewardSource) if source == text.lower()), None)


@dataclass(frozen=True)
class SeriesName:
    """`demonstrations.TASK`, `practice.TASK` or `eval.TASK-MODEL.TIMESTAMP.vVERSION`, where TASK is a task digest."""

    kind: SeriesKind
    task_digest: str
    model: str = ""  # the pretrained policy's name; this field and the next two apply to evaluations only
    timestamp: str = ""  # the start of the session in UTC, as YYYYMMDD-HHMMSS
    version: int = 0

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """Parse `name`. Return None if it has another format, as the series of the demo and of imports do."""
        if match := _TASK_SERIES_PATTERN.fullmatch(name):
            return cls("practice" if match[1] == "practice" else "demonstrations", match[2])
        if match := _EVALUATION_SERIES_PATTERN.fullmatch(name):
            return cls("eval", task_digest=match[1], model=match[2], timestamp=match[3], version=int(match[4]))
        return None

    def __str__(self) -> str:
        if self.kind == "eval":
            return f"eval.{self.task_digest}-{self.model}.{self.timestamp}.v{self.version}"
        return f"{self.kind}.{self.task_digest}"
