"""Stores instructions with images beside a LeRobot dataset, whose own tasks hold only their text."""

from pathlib import Path

from msgspec import Struct

from etude_core.schema.instruction import Instruction
from etude_core.storage.atomic_io import read_json, write_json
from etude_core.vision import prompt_images

INSTRUCTIONS_FILE = "meta/etude_instructions.json"
FORMAT_VERSION = 1


class _InstructionsFile(Struct):
    episodes: dict[int, list[Instruction]]  # by episode index: the given instruction, then any with crops


def write_image_instructions(root: Path, instructions_by_episode: dict[int, list[Instruction]]) -> None:
    """Write the instructions of the dataset at `root`, by episode index."""
    write_json(root / INSTRUCTIONS_FILE, _InstructionsFile(instructions_by_episode), FORMAT_VERSION)


def _validate_instruction(instruction: Instruction) -> Instruction:
    for image in instruction.images:
        prompt_images.decode_jpeg(image.jpeg)
    return Instruction.from_parts(instruction.parts)


def read_image_instructions(root: Path) -> dict[int, list[Instruction]]:
    """Return the validated instructions of the dataset at `root` by episode index. Only exports have any."""
    if not (path := root / INSTRUCTIONS_FILE).exists():
        return {}
    stored = read_json(path, _InstructionsFile, FORMAT_VERSION).episodes
    return {index: list(map(_validate_instruction, instructions)) for index, instructions in stored.items()}
