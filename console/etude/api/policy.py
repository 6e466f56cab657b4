"""Runs a workspace's policy in the caller's process, with the requests and replies of `etude serve policy`."""

import time
from collections.abc import Mapping
from typing import Any, Self

from etude.api.arguments import PathArgument, check_choice, resolve_workspace_root
from etude.training.runs import TrainingRun
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import UsePolicy
from etude_core.transport.service import Device
from etude_policy.serving.request_translation import RequestTranslator, make_metadata, make_reply


class Policy:
    """A trained policy, as `load_policy` returns it. It is a context manager, and is not thread-safe.

    `instruction` is the default prompt, and `version` the policy's version. `metadata` has `rate_hz`, the image shapes
    by key in `cameras`, the state's names in `state`, and the action space in `actions`.
    """

    def __init__(self, run: TrainingRun, version: int, device: Device) -> None:
        instruction = run.require_complete_instruction()
        path = run.require_version_path(version)
        robot_spec = run.load_robot_spec()
        self.instruction: str = instruction.text
        self.version: int = version
        self.metadata: dict[str, Any] = make_metadata(robot_spec)
        self._translator = RequestTranslator("python", robot_spec, instruction)
        self._is_closed = False

        # These load torch.
        from etude_core.nn.modules import select_device
        from etude_policy.inference.policy_runner import PolicyRunner

        self._runner = PolicyRunner(run.workspace, select_device(device))
        self._runner.use_policy(UsePolicy(path))

    def infer(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """Return the action chunk that begins at `observation`. No safety filter is applied to it.

        Args:
            observation: `observation/CAMERA`, RGB uint8 [height, width, 3] in the camera's aspect ratio, for each
                camera, and `observation/state` [state values]. Optional keys are `prompt`, which replaces the
                instruction; `reset`, whether an episode begins here; and `observation/pose` [axes], the last
                position target that was sent.

        Returns:
            `actions`, float32 [ticks, axes] in the robot's units, and `policy_timing` and `server_timing`, each with
            `infer_ms`.

        Raises:
            EtudeError: A key is missing or has a wrong shape or type, a state or pose value is not finite or exceeds
                1e12 in magnitude, the actions are not finite, or the policy is closed.
        """
        if self._is_closed:
            raise EtudeError("The policy is closed; call load_policy again.")
        start_time = time.monotonic()
        chunk = self._runner.handle_observation(self._translator.parse_request(observation))
        assert chunk is not None  # each request asks for one
        return make_reply(chunk, time.monotonic() - start_time)

    def reset(self) -> None:
        """Make the next observation the first of an episode."""
        self._runner.end_episode(self._translator.end_episode())

    def close(self) -> None:
        """Stop the base policy's process or connection, if there is one."""
        self._is_closed = True
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()


def load_policy(
    path: PathArgument, instruction: str | None = None, version: int | None = None, *, device: Device = "auto"
) -> Policy:
    """Load a policy of the workspace `path`.

    Args:
        path: The workspace's directory.
        instruction: The task, with any images as `{mug.jpg}`. None selects that of the latest episode.
        version: 0 is the pretrained policy, and practice adds the others. None selects the one in use.
        device: "cpu", "cuda", or "auto" for a GPU if there is one.

    Raises:
        EtudeError: The workspace has no such policy.
    """
    check_choice("device", device, Device)
    run = TrainingRun.load(Workspace(resolve_workspace_root(path)), instruction)
    return Policy(run, run.active_version if version is None else version, device)
