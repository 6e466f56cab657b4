"""MJCF elements and textures that all emulator scenes share."""

import cv2
import numpy as np

# The scene's one directional light. `SceneRenderer` sets its direction and intensity for each episode.
LIGHT_XML = '<light name="key" directional="true" castshadow="false" specular="0 0 0"/>'


def encode_png(image: np.ndarray) -> bytes:
    return cv2.imencode(".png", image)[1].tobytes()


def make_table_texture() -> bytes:
    """Return a PNG of smooth noise, which gives the camera shift check keypoints, as wood grain does."""
    noise = cv2.resize(np.random.default_rng(0).random((64, 64)), (512, 512), interpolation=cv2.INTER_CUBIC)
    return encode_png(((0.65 + 0.35 * noise[..., None]) * [140, 165, 180]).astype(np.uint8))


def make_visual_xml(width: int, height: int, stack_count: int = 2) -> str:
    """Return the image size and quality settings for software rendering. Spheres need a larger `stack_count`."""
    return f"""<visual>
    <global offwidth="{width}" offheight="{height}"/>
    <quality offsamples="0" shadowsize="0" numslices="12" numstacks="{stack_count}" numquads="1"/>
    <headlight ambient=".5 .5 .5" diffuse=".25 .25 .25" specular="0 0 0"/>
  </visual>"""
