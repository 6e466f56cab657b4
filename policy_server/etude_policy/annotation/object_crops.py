"""Replaces the object phrases of an episode's instruction with crops, after Interleave-VLA (arXiv 2505.02152).

An open-vocabulary detector proposes boxes in the first frames, and the episode verifies them: a task's object is
unchanged while the arm starts to move, and has changed by the last frame.
"""

from dataclasses import dataclass

import cv2
import numpy as np
import torch

from etude_core.errors import EtudeError
from etude_core.hub_timeouts import limit_hub_timeouts
from etude_core.schema.instruction import ImagePart, Instruction, TextPart
from etude_core.storage.episode_store import Episode
from etude_core.transport.messages import Crop, CropAnnotation
from etude_core.vision import prompt_images
from etude_policy.annotation.noun_phrases import find_object_phrases

DISTRACTOR_LABELS = ("robot arm", "robot gripper")
MAX_BOX_AREA_FRACTION = 0.4  # of the frame
BOX_PADDING_FRACTION = 0.15  # of a box, on each side
MIN_DETECTION_SCORE = 0.003
MIN_RELATIVE_SCORE = 0.3  # of a candidate box, as a fraction of the phrase's best score
MIN_CHANGED_PIXEL_FRACTION = 0.3  # of a box's pixels
MOTION_ONSET_FRACTION = 0.3  # motion starts when the changed pixel count reaches this fraction of its maximum
PIXEL_CHANGE_THRESHOLD_LEVELS = 35  # out of 255, in any color channel


@dataclass(frozen=True)
class _CameraDetections:
    camera: str
    first_frame: np.ndarray
    change_mask: np.ndarray  # bool [height, width]
    scores: np.ndarray  # [boxes, queries]
    boxes: np.ndarray  # [boxes, 4]: left, top, right and bottom, in px


def _compute_task_change_mask(frames: list[np.ndarray]) -> np.ndarray:
    """Return the pixels that differ in the last frame, except those that change early and so belong to the arm."""
    first = cv2.blur(frames[0], (3, 3))
    is_changed = np.array(
        [cv2.absdiff(first, cv2.blur(frame, (3, 3))).max(2) > PIXEL_CHANGE_THRESHOLD_LEVELS for frame in frames]
    )
    changed_counts = is_changed.sum((1, 2))
    return is_changed[-1] & ~is_changed[
        : np.argmax(changed_counts >= MOTION_ONSET_FRACTION * changed_counts.max()) + 1
    ].any(0)


class CropAnnotator:
    """Annotates episodes with the OWL-ViT or OWLv2 model `detector_name`, a hub repository or a directory."""

    def __init__(self, detector_name: str, device: str) -> None:
        import transformers  # slow to import, and needed only here

        limit_hub_timeouts()
        try:
            self._processor = transformers.AutoProcessor.from_pretrained(detector_name)
            model_class = transformers.AutoModelForZeroShotObjectDetection
            self._model = model_class.from_pretrained(detector_name, use_safetensors=True).to(device).eval()
        except (OSError, ValueError) as error:
            raise EtudeError(
                f"The detector {detector_name} cannot be loaded; check its name and the connection."
            ) from error
        if self._model.config.model_type not in ("owlvit", "owlv2"):
            raise EtudeError(f"{detector_name} is not an OWL-ViT or OWLv2 model.")

    @torch.no_grad()
    def _detect_objects(self, camera: str, frames: list[np.ndarray], object_names: list[str]) -> _CameraDetections:
        """Detect objects in the first frame. It is padded to a square, so that neither detector crops or pads it."""
        first = frames[0]
        side = max(first.shape[:2])
        queries = [f"a photo of a {name}" for name in (*object_names, *DISTRACTOR_LABELS)]
        square = np.pad(first, [(0, side - first.shape[0]), (0, side - first.shape[1]), (0, 0)], constant_values=128)
        inputs = self._processor(text=[queries], images=square, truncation=True, return_tensors="pt")
        outputs = self._model(**inputs.to(self._model.device))
        centers, sizes = np.split(side * outputs.pred_boxes[0].cpu().numpy(), 2, axis=1)
        boxes = (
            np.hstack([centers - sizes / 2, centers + sizes / 2]).clip(0, first.shape[1::-1] * 2).round().astype(int)
        )
        return _CameraDetections(
            camera=camera,
            first_frame=first,
            change_mask=_compute_task_change_mask(frames),
            scores=outputs.logits[0].sigmoid().cpu().numpy(),
            boxes=boxes,
        )

    @staticmethod
    def _find_verified_box(detections: _CameraDetections, query_index: int) -> tuple[float, np.ndarray] | None:
        scores = detections.scores[:, query_index]
        sizes = detections.boxes[:, 2:] - detections.boxes[:, :2]
        has_valid_size = (sizes.min(1) >= prompt_images.MIN_IMAGE_SIZE_PX) & (
            sizes.prod(1) < MAX_BOX_AREA_FRACTION * detections.change_mask.size
        )
        scores = scores * (has_valid_size & (detections.scores.argmax(1) == query_index))
        for index in np.argsort(-scores):
            left, top, right, bottom = detections.boxes[index]
            if scores[index] < max(MIN_DETECTION_SCORE, MIN_RELATIVE_SCORE * scores.max()):
                break
            if detections.change_mask[top:bottom, left:right].mean() > MIN_CHANGED_PIXEL_FRACTION:
                return float(scores[index]), detections.boxes[index]
        return None

    def annotate_episode(self, episode: Episode) -> CropAnnotation:
        """Return the instruction of `episode` with a crop in place of each phrase whose box is verified."""
        text = episode.summary.start.instruction.text
        if not (phrases := find_object_phrases(text)):
            return CropAnnotation(None, [])
        observations = [images for _, images in episode.iter_observations()]
        object_names = [name for _, _, name in phrases]
        views = [
            self._detect_objects(camera, [images[camera] for images in observations], object_names)
            for camera in observations[0]
        ]
        parts = list[TextPart | ImagePart]()
        crops = list[Crop]()
        text_offset = 0
        for query_index, (start, end, name) in enumerate(phrases):
            if candidates := [
                (*verified, view) for view in views if (verified := self._find_verified_box(view, query_index))
            ]:
                score, box, view = max(candidates, key=lambda candidate: candidate[0])
                margin = np.ceil(BOX_PADDING_FRACTION * (box[2:] - box[:2])).astype(int)
                (left, top) = (box[:2] - margin).clip(0)
                (right, bottom) = box[2:] + margin
                image_part = ImagePart(
                    text[start:end], prompt_images.encode_jpeg(view.first_frame[top:bottom, left:right])
                )
                parts = [*parts, TextPart(text[text_offset:start]), image_part]
                text_offset = end
                crops.append(Crop(name, view.camera, box.tolist(), score))
        return CropAnnotation(Instruction.from_parts([*parts, TextPart(text[text_offset:])]) if crops else None, crops)
