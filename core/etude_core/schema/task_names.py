"""Matches a typed instruction with the tasks that a workspace already has."""

import difflib
import re
import unicodedata
from collections.abc import Iterable

from msgspec.structs import replace

from etude_core.errors import emit_warning
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.schema.instruction import ImagePart, Instruction

MIN_NEAR_MISS_SIMILARITY = 0.85  # difflib's ratio
# Sentence punctuation and quotes. A point or a comma before a digit is part of a number.
_PUNCTUATION_PATTERN = re.compile(r"""[.,](?!\d)|[!?;"'\u00a1\u00bf\u2018\u2019\u201c\u201d\u3001\u3002]""")


def normalize_task_name(instruction: Instruction) -> str:
    """Return the words of `instruction` without letter case, sentence punctuation or image captions."""
    text = " ".join("\0" if isinstance(part, ImagePart) else part.text for part in instruction.parts)
    return " ".join(_PUNCTUATION_PATTERN.sub(" ", unicodedata.normalize("NFKC", text).casefold()).split())


def list_tasks(episodes: Iterable[EpisodeSummary]) -> dict[str, Instruction]:
    """Return the latest instruction of each task among `episodes`, by task digest."""
    return {episode.start.instruction.task_digest: episode.start.instruction for episode in episodes}


def replace_images(instruction: Instruction, images: list[ImagePart]) -> Instruction:
    """Return `instruction` with `images`, which must be as many, in place of its own."""
    remaining = iter(images)
    parts = tuple(next(remaining) if isinstance(part, ImagePart) else part for part in instruction.parts)
    return replace(instruction, parts=parts)


def find_task(tasks: dict[str, Instruction], instruction: Instruction) -> Instruction | None:
    """Return the one of `tasks` that `instruction` names, or None.

    An equal digest takes precedence, so stored tasks that differ only in punctuation remain distinct.
    """
    name = normalize_task_name(instruction)
    matches = (task for task in tasks.values() if normalize_task_name(task) == name)
    return tasks.get(instruction.task_digest) or next(matches, None)


def suggest_task(tasks: dict[str, Instruction], instruction: Instruction) -> str:
    """Return a sentence that offers the one of `tasks` closest to `instruction`, or "" if none is close."""
    texts = {normalize_task_name(task): task.text for task in tasks.values()}
    matches = difflib.get_close_matches(normalize_task_name(instruction), texts, 1, MIN_NEAR_MISS_SIMILARITY)
    return f'Did you mean "{texts[matches[0]]}"?' if matches else ""


def match_existing_task(episodes: Iterable[EpisodeSummary], instruction: Instruction) -> Instruction:
    """Return `instruction` in the words of the task among `episodes` that it names, with its own images.

    A new task is returned unchanged, with a warning if it is close to an existing one.
    """
    tasks = list_tasks(episodes)
    if task := find_task(tasks, instruction):
        return replace_images(task, instruction.images)
    if suggestion := suggest_task(tasks, instruction):
        emit_warning(f'"{instruction.text}" is a new task. {suggestion}')
    return instruction
