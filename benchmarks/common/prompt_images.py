"""Prompt images of the tabletop's objects, as a user would supply them. None is cropped from an episode."""

from typing import Literal

import cv2
import numpy as np

from benchmarks.environments.tabletop.objects import COLORS, SceneObject, sample_object_poses
from etude_core.schema.episode_records import SceneSeed
from etude_robot.sim.headless_rendering import use_headless_rendering

with use_headless_rendering():
    from benchmarks.environments.tabletop.environment import CAMERA
    from benchmarks.environments.tabletop.scene import render_object_image, render_target_mask

PromptStyle = Literal["photo", "viewpoint", "sketch"]


def _render_sketch(scene_object: SceneObject, seed: int) -> np.ndarray:
    """Draw a jittered outline and a zigzag fill on white, in roughly the object's color and without its pattern."""
    rng = np.random.default_rng(seed)
    plain = render_object_image(SceneObject(scene_object.shape, scene_object.color, "plain"), seed, False)
    object_mask = (abs(plain.astype(int) - plain[0, 0]).sum(2) > 30).astype(np.uint8)
    outline = max(cv2.findContours(object_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0], key=len)[::12, 0]
    pen_color = np.clip(255 * np.array(COLORS[scene_object.color]) + rng.normal(0, 15, 3), 0, 255).tolist()
    rows = [(y, np.flatnonzero(object_mask[y])) for y in range(0, len(object_mask), 7) if object_mask[y].any()]
    zigzag = np.array([(xs[-(row_index % 2)], y) for row_index, (y, xs) in enumerate(rows)])
    canvas = np.full_like(plain, 255)
    for points, closed in ((outline, True), (zigzag, False)):
        cv2.polylines(canvas, [(points + rng.normal(0, 2.5, points.shape)).astype(np.int32)], closed, pen_color, 6)
    return canvas


def render_prompt_image(scene_object: SceneObject, style: PromptStyle, seed: int) -> np.ndarray:
    """Return an RGB uint8 image [height, width, 3] of `scene_object` in the given `style`."""
    return (
        _render_sketch(scene_object, seed)
        if style == "sketch"
        else render_object_image(scene_object, seed, out_of_domain=style == "viewpoint")
    )


def compute_true_box(scene_seed: SceneSeed) -> np.ndarray:
    """Return the task object's left, top, right and bottom in px in the first frame. It is used only for scoring."""
    left, top, width, height = cv2.boundingRect(
        render_target_mask(sample_object_poses(scene_seed), CAMERA.width).astype(np.uint8)
    )
    return np.array([left, top, left + width, top + height])
