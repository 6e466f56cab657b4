"""The objects, their descriptions and their random poses. This module does not import MuJoCo."""

from dataclasses import dataclass

import numpy as np

from etude_core.schema.episode_records import SceneSeed

GeomSpec = tuple[str, tuple[float, ...], tuple[float, float, float]]  # MuJoCo's type, size and position, in cm

COLORS = {
    "red": (0.85, 0.1, 0.1),
    "orange": (1.0, 0.55, 0.05),
    "yellow": (0.95, 0.9, 0.1),
    "green": (0.1, 0.65, 0.15),
    "turquoise": (0.1, 0.8, 0.8),
    "blue": (0.1, 0.2, 0.9),
    "purple": (0.55, 0.15, 0.75),
    "pink": (1.0, 0.5, 0.7),
}
PATTERNS = ("plain", "checkered", "speckled")
SEEN_SHAPES: dict[str, list[GeomSpec]] = {
    "cube": [("box", (2.5, 2.5, 2.5), (0, 0, 2.5))],
    "ball": [("sphere", (3,), (0, 0, 3))],
    "can": [("cylinder", (2.4, 3), (0, 0, 3))],
    "brick": [("box", (3.6, 1.8, 1.6), (0, 0, 1.6))],
    "cross": [("box", (3.5, 1.2, 1.6), (0, 0, 1.6)), ("box", (1.2, 3.5, 1.6), (0, 0, 1.6))],
    "mushroom": [("cylinder", (1.8, 2), (0, 0, 2)), ("ellipsoid", (3.3, 3.3, 1.3), (0, 0, 4.6))],
}
UNSEEN_SHAPES: dict[str, list[GeomSpec]] = {
    "egg": [("ellipsoid", (3.6, 2.5, 2.5), (0, 0, 2.5))],
    "snowman": [("sphere", (2.7,), (0, 0, 2.5)), ("sphere", (1.8,), (0, 0, 5.9))],
    "top hat": [("cylinder", (3.5, 0.4), (0, 0, 0.4)), ("cylinder", (2.1, 2.6), (0, 0, 2.6))],
    "staircase": [("box", (3, 2.4, 1.3), (0, 0, 1.3)), ("box", (1.5, 2.4, 1.3), (1.5, 0, 3.9))],
    "bottle": [("cylinder", (2.3, 2.2), (0, 0, 2.2)), ("cylinder", (0.9, 1.5), (0, 0, 5.9))],
}
OBJECTS_PER_SHAPE = 6
OBJECTS_PER_SCENE = 4
SUCCESS_DISTANCE_M = 0.06  # that the target object must be pushed
MAX_DISTRACTOR_DISPLACEMENT_M = 0.03
_MIN_DISTANCE_M = 0.11  # between any two objects
_MIN_LATERAL_DISTANCE_M = 0.085  # between two objects that one push could both touch


@dataclass(frozen=True)
class SceneObject:
    shape: str
    color: str
    pattern: str

    @property
    def description(self) -> str:
        return f"{self.color} {self.pattern} {self.shape}".replace(" plain", "")

    @property
    def task(self) -> str:
        return self.description.replace(" ", "-")

    @property
    def geoms(self) -> list[GeomSpec]:
        return (SEEN_SHAPES | UNSEEN_SHAPES)[self.shape]


def _make_objects(shapes: dict[str, list[GeomSpec]], seed: int) -> list[SceneObject]:
    rng = np.random.default_rng(seed)
    return [
        SceneObject(shape, str(color), PATTERNS[index % len(PATTERNS)])
        for shape in shapes
        for index, color in enumerate(rng.permutation(list(COLORS))[:OBJECTS_PER_SHAPE])
    ]


SEEN_OBJECTS = _make_objects(SEEN_SHAPES, seed=0)
UNSEEN_OBJECTS = _make_objects(UNSEEN_SHAPES, seed=1)
OBJECTS_BY_TASK = {scene_object.task: scene_object for scene_object in (*SEEN_OBJECTS, *UNSEEN_OBJECTS)}


def _has_clearance(positions_m: np.ndarray) -> bool:
    gaps_m = abs(positions_m[:, None] - positions_m)[np.triu_indices(len(positions_m), 1)]
    return bool(
        (
            (np.hypot(*gaps_m.T) > _MIN_DISTANCE_M) & ((gaps_m[:, 0] > _MIN_LATERAL_DISTANCE_M) | (gaps_m[:, 1] > 0.17))
        ).all()
    )


def sample_object_poses(scene_seed: SceneSeed) -> list[tuple[SceneObject, np.ndarray]]:
    """Return each object with its pose [x_m, y_m, yaw_rad]: the target first, then distractors of the same split."""
    rng = np.random.default_rng(scene_seed.seed)
    target = OBJECTS_BY_TASK[scene_seed.task]
    distractors = [
        scene_object
        for scene_object in (SEEN_OBJECTS if target in SEEN_OBJECTS else UNSEEN_OBJECTS)
        if scene_object != target
    ]
    while not _has_clearance(positions_m := rng.uniform((-0.19, -0.1), (0.19, 0.12), (OBJECTS_PER_SCENE, 2))):
        pass
    poses = np.column_stack([positions_m, rng.uniform(0, 2 * np.pi, OBJECTS_PER_SCENE)])
    return list(zip([target, *(distractors[i] for i in rng.permutation(len(distractors)))], poses, strict=False))
