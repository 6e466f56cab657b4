"""The order and the sizes of the parts of the networks' input vector."""

import itertools
from dataclasses import dataclass, fields
from typing import Self


@dataclass(frozen=True)
class ObservationLayout:
    """The slice of an observation that holds each part. Stored weights depend on the order of these fields."""

    pose: slice  # committed for the start of the chunk
    tracking_error: slice  # the measured position minus that pose
    other_state: slice  # the entries of the state that no action axis has
    task_layout: slice  # principal components of the first frames, fitted to the practiced task
    demo_layout: slice  # the same, fitted to the demonstrations
    prompt_positions: slice  # of the instruction's images in the first frames
    scene: slice  # identifies the demonstrated scene
    base_action: slice  # the velocity that a base policy proposes
    text: slice
    visual: slice  # of the present frames

    @classmethod
    def from_sizes(cls, **sizes: int) -> Self:
        """Make the layout from the size of each part, by field name. An omitted part is empty."""
        boundaries = itertools.accumulate((sizes.get(field.name, 0) for field in fields(cls)), initial=0)
        return cls(*itertools.starmap(slice, itertools.pairwise(boundaries)))

    @property
    def size(self) -> int:
        return self.visual.stop
