"""The content behind each URL of the web page, independent of the HTTP library."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files

import cv2
import msgspec

from etude.cli.instruction_parser import format_instruction, parse_instruction
from etude.reporting.episode_rows import make_episode_row
from etude.reporting.metrics import compute_learning_curve
from etude.ui.keyboard import KeyPress
from etude.ui.state import UiState
from etude_core.config.rig_config import KeyAction
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import Outcome
from etude_core.schema.instruction import ImagePart
from etude_core.schema.robot_spec import Name
from etude_core.schema.task_names import match_existing_task
from etude_core.storage.workspace import Workspace
from etude_core.vision import prompt_images

_STATIC_MEDIA_TYPES = {
    "page.html": "text/html",
    "page.css": "text/css",
    "page.js": "text/javascript",
    "compose.js": "text/javascript",
}


@dataclass(frozen=True)
class Content:
    """The body of a response."""

    media_type: str
    body: bytes


class _KeyCommand(msgspec.Struct, tag="key"):
    action: KeyAction


class _RelabelCommand(msgspec.Struct, tag="label"):
    episode: Name
    outcome: Outcome


class _InstructionCommand(msgspec.Struct, tag="instruction"):
    text: str  # with the images numbered from 1, in braces
    images: list[bytes]

    def get_image(self, number: str) -> ImagePart:
        if not (number.isdecimal() and 1 <= int(number) <= len(self.images)):
            raise EtudeError(f"There is no picture {{{number}}}; add it, and use the number under it.")
        jpeg = self.images[int(number) - 1]
        prompt_images.decode_jpeg(jpeg)  # rejects a damaged image
        return ImagePart("", jpeg)


def _encode_json(value: object) -> Content:
    return Content("application/json", msgspec.json.encode(value))


class PageRoutes:
    """One method for each URL. A method returns None if the resource does not exist."""

    def __init__(
        self,
        workspace: Workspace,
        ui_state: UiState,
        on_key_press: Callable[[KeyPress], None],
        on_relabel: Callable[[str, Outcome], None],
    ) -> None:
        self._workspace = workspace
        self._ui_state = ui_state
        self._on_key_press = on_key_press
        self._on_relabel = on_relabel

    def read_static_file(self, filename: str) -> Content | None:
        """Return one of the page's HTML, CSS and JavaScript files."""
        if filename not in _STATIC_MEDIA_TYPES:
            return None
        body = (files("etude.ui.web") / filename).read_bytes()
        return Content(f"{_STATIC_MEDIA_TYPES[filename]}; charset=utf-8", body)

    def get_state(self) -> Content:
        """Return the JSON that `page.js` polls."""
        ui_state = self._ui_state
        status = ui_state.robot_status
        instruction = ui_state.instruction
        stage = ui_state.current_stage if ui_state.stages else None
        episodes = list(stage.episodes) if stage else []
        state: dict[str, object] = {
            "heading": ui_state.heading,
            "prompt": ui_state.prompt,
            "message": ui_state.last_message,
            "arm": ui_state.arm_text,
            "policy": ui_state.policy,
            "timing": ui_state.timing_text,
            "services": ui_state.service_lines,
            "warning": ui_state.warning,
            "stop_reason": status.stop_reason if status else "",
            "instruction": None,
            "cameras": list(status.images) if status else [],
            "keys": ui_state.key_hints,
            "progress": ui_state.progress_history,
            "success": stage.success_rate if stage else None,
            "curve": [(point.minutes, point.success) for point in compute_learning_curve(episodes)],
            "labels": hash(tuple(episode.outcome for episode in episodes)),  # the page refetches the list if it changes
        }
        if instruction:
            state["instruction"] = {
                "text": format_instruction(instruction),
                "images": [image.jpeg for image in instruction.images if image.jpeg],
                "is_task_fixed": ui_state.is_task_fixed,
            }
        return _encode_json(state)

    def get_camera_frame(self, camera: str) -> Content | None:
        """Return the latest frame of `camera` as a JPEG."""
        status = self._ui_state.robot_status
        if not status or camera not in status.images:
            return None
        _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(status.images[camera], cv2.COLOR_RGB2BGR))
        return Content("image/jpeg", jpeg.tobytes())

    def list_episodes(self) -> Content:
        """Return the rows of `etude episodes --json`."""
        return _encode_json([make_episode_row(summary) for summary in self._workspace.episodes.list_summaries()])

    def get_episode(self, episode_name: str) -> Content:
        """Return an episode's camera names, and the reward's progress values if it has been scored."""
        cameras = [path.stem for path in self._workspace.episodes.list_video_paths(episode_name)]
        progress_path = self._workspace.get_progress_path(episode_name)
        try:
            progress = json.loads(progress_path.read_bytes())
        except OSError, ValueError:  # not scored yet, or a damaged cache file
            progress = []
        return _encode_json({"cameras": cameras, "progress": progress})

    def read_video(self, episode_name: str, camera: str) -> Content | None:
        """Return an episode's MP4 file for `camera`."""
        for path in self._workspace.episodes.list_video_paths(episode_name):
            if path.stem == camera:
                return Content("video/mp4", path.read_bytes())
        return None

    def convert_image(self, body: bytes) -> Content:
        """Convert an uploaded image to an instruction's JPEG, and return it as a base64 JSON string."""
        return _encode_json(prompt_images.convert_to_prompt_jpeg(body, "That picture"))

    def apply_command(self, body: bytes) -> Content:
        """Apply a key press, a label or an instruction, which `body` holds as JSON."""
        command = msgspec.json.decode(body, type=_KeyCommand | _RelabelCommand | _InstructionCommand)
        if isinstance(command, _KeyCommand):
            self._on_key_press(KeyPress(command.action, "page"))
        elif isinstance(command, _InstructionCommand):
            instruction = parse_instruction(command.text, load_image=command.get_image)
            instruction = match_existing_task(self._workspace.episodes.list_summaries(), instruction)
            self._ui_state.validate_instruction_change(instruction)
            self._ui_state.set_instruction(instruction)
            self._ui_state.show_message("The next episode has the new instruction")
        else:
            self._workspace.episodes.load(command.episode)  # rejects a damaged episode while the page can be told
            self._on_relabel(command.episode, command.outcome)
        return Content("text/plain", b"")
