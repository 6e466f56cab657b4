"""Parses and formats an instruction's text form, in which an image is a file name in braces."""

import re
from collections.abc import Callable
from pathlib import Path

from etude_core.errors import EtudeError
from etude_core.schema.instruction import ImagePart, Instruction, TextPart
from etude_core.vision import prompt_images

MAX_IMAGE_NAME_LENGTH = 40
_BRACE_PATTERN = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")


def _load_image_file(name: str) -> ImagePart:
    path = Path(name).expanduser()
    if not path.is_file():
        raise EtudeError(f"The picture {name!r} is not a file. Write {{{{ and }}}} for braces that are only text.")
    with path.open("rb") as file:
        content = file.read(prompt_images.MAX_FILE_BYTES + 1)
    return ImagePart(path.stem[:MAX_IMAGE_NAME_LENGTH], prompt_images.convert_to_prompt_jpeg(content, name))


def parse_instruction(
    raw_instruction: str, allow_placeholders: bool = False, load_image: Callable[[str], ImagePart] = _load_image_file
) -> Instruction:
    """Parse `raw_instruction`, in which `{NAME}` is the image `load_image(NAME)` and a doubled brace is literal.

    If `allow_placeholders`, `{}` stands for an image that is supplied later.
    """
    parts: list[TextPart | ImagePart] = []
    text = ""
    offset = 0
    for match in _BRACE_PATTERN.finditer(raw_instruction):
        text += raw_instruction[offset : match.start()]
        offset = match.end()
        if match[1] is not None:
            if not (name := match[1].strip()) and not allow_placeholders:
                raise EtudeError("The braces are empty; put the name of a picture's file between them.")
            parts += [TextPart(text), load_image(name) if name else ImagePart("")]
            text = ""
        elif len(match[0]) == 2:
            text += match[0][0]
        else:
            raise EtudeError(f"The instruction has a lone {match[0]}; write it twice if it is only text.")
    return Instruction.from_parts([*parts, TextPart(text + raw_instruction[offset:])])


def format_instruction(instruction: Instruction) -> str:
    """Return the text form of `instruction`, with its images numbered from 1 and its placeholders as `{}`."""
    image_numbers = iter(range(1, len(instruction.parts) + 1))
    return " ".join(
        f"{{{next(image_numbers) if part.jpeg else ''}}}"
        if isinstance(part, ImagePart)
        else part.text.replace("{", "{{").replace("}", "}}")
        for part in instruction.parts
    )
