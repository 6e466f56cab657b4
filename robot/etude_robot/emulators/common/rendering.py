"""Renders a scene's cameras under a given lighting, with sensor noise."""

import cv2
import mujoco
import numpy as np

from etude_robot.emulators.common.lighting import Lighting

TABLE_IRRADIANCE = 0.25  # from the directional light, at any zenith angle, so that the gain alone sets the brightness
NOISE_OFFSET_COUNT = 1 << 16  # a frame's noise is a window into one precomputed array, at one of these offsets


class SceneRenderer:
    """Owns an OpenGL context, so it must be created, used and closed on one thread."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self._model = model
        self._data = mujoco.MjData(model)
        self.image_shape = (model.vis.global_.offheight, model.vis.global_.offwidth, 3)
        self._renderer = mujoco.Renderer(model, *self.image_shape[:2])
        for effect in ("mjRND_SHADOW", "mjRND_REFLECTION", "mjRND_SKYBOX", "mjRND_HAZE"):
            self._renderer.scene.flags[getattr(mujoco.mjtRndFlag, effect)] = False
        noise_size = np.prod(self.image_shape) + NOISE_OFFSET_COUNT
        self._unit_noise = np.random.default_rng(0).standard_normal(noise_size, dtype=np.float32)
        self._lighting: Lighting | None = None

    def set_state(self, qpos: np.ndarray, lighting: Lighting, mocap_pose: np.ndarray | None = None) -> None:
        """Set what `render_image` shows. `mocap_pose` [7] is the position in m and quaternion of any mocap body."""
        if lighting is not self._lighting:
            self._set_lighting(lighting)
        self._data.qpos[:] = qpos
        if mocap_pose is not None:
            self._data.mocap_pos[:] = mocap_pose[:3]
            self._data.mocap_quat[:] = mocap_pose[3:]
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_camlight(self._model, self._data)

    def _set_lighting(self, lighting: Lighting) -> None:
        self._lighting = lighting
        light = self._model.light("key")
        light.dir = lighting.direction
        light.diffuse = TABLE_IRRADIANCE / -lighting.direction[2]
        levels = np.arange(256)[:, None, None] * lighting.channel_gains[:, None, None]
        self._lookup_tables = np.rint(levels).clip(0, 255).astype(np.uint8)  # [camera, 256, 1, 3]
        self._noise = np.rint(lighting.noise_std * self._unit_noise).astype(np.int8)

    def render_image(self, camera: str, noise_offset: int) -> np.ndarray:
        """Return uint8 RGB [height, width, 3]. `noise_offset` in [0, NOISE_OFFSET_COUNT) selects the sensor noise."""
        self._renderer.update_scene(self._data, camera)
        image = cv2.LUT(self._renderer.render(), self._lookup_tables[self._model.camera(camera).id])
        noise = self._noise[noise_offset : noise_offset + image.size].reshape(image.shape)
        return cv2.add(image, noise, dtype=cv2.CV_8U)

    def close(self) -> None:
        self._renderer.close()
