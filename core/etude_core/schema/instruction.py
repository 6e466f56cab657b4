"""Task instructions: text interleaved with images."""

import hashlib
import unicodedata
from collections.abc import Iterable
from typing import Annotated, Self

from msgspec import Meta, Struct

from etude_core.errors import EtudeError

MAX_CHARACTERS = 500
MAX_IMAGES = 16
IMAGE_PLACEHOLDER = "this"  # replaces each image in the text encoder's input


class TextPart(Struct, frozen=True, tag="text"):
    """A span of text in an instruction."""

    text: str


class ImagePart(Struct, frozen=True, tag="picture"):
    """An image of an object in an instruction."""

    text: str  # the caption, shown to people and to text-only models in place of the image
    jpeg: Annotated[bytes, Meta(max_length=2**17)] = b""  # empty until the operator supplies it in the web UI


class Instruction(Struct, frozen=True, omit_defaults=True):
    """Text and image parts in reading order.

    Each part is tagged with its type, so that stored instructions stay valid when types are added.
    """

    parts: tuple[TextPart | ImagePart, ...]
    # Of a renamed task: its parts before the renaming, without image content. They still identify the task and are
    # the models' input, so that its runs and policies are unaffected.
    original_parts: tuple[TextPart | ImagePart, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        """Build a text-only instruction. Braces are literal, so text from a dataset or a client never opens a file."""
        return cls.from_parts([TextPart(text)])

    @classmethod
    def from_parts(cls, parts: Iterable[TextPart | ImagePart]) -> Self:
        """Normalize Unicode and whitespace, drop empty text parts, and raise `EtudeError` if the result is invalid."""
        normalized: list[TextPart | ImagePart] = []
        for part in parts:
            text = " ".join(unicodedata.normalize("NFC", part.text).split())
            if isinstance(part, ImagePart):
                normalized.append(ImagePart(text or IMAGE_PLACEHOLDER, part.jpeg))
            elif text:
                normalized.append(TextPart(text))
        instruction = cls(tuple(normalized))
        if not (instruction.images or any(character.isalnum() for character in instruction.text)):
            raise EtudeError('The instruction is empty; say what to do in words, such as "close the window".')
        if len(instruction.text) > MAX_CHARACTERS:
            raise EtudeError(
                f"The instruction has {len(instruction.text)} characters and the limit is {MAX_CHARACTERS}."
            )
        if len(instruction.images) > MAX_IMAGES:
            raise EtudeError(f"The instruction has {len(instruction.images)} images and the limit is {MAX_IMAGES}.")
        if any(unicodedata.category(character) in ("Cc", "Cs") for character in instruction.text):
            raise EtudeError("The instruction holds a control character, or bytes that are not UTF-8.")
        return instruction

    @property
    def images(self) -> list[ImagePart]:
        """The image parts, in reading order."""
        return [part for part in self.parts if isinstance(part, ImagePart)]

    def _join_parts(self, image_format: str, use_original: bool = False) -> str:
        """Join the parts with spaces, formatting each image's caption with `image_format`.

        With `use_original`, a renamed task has its original words.
        """
        parts = self.original_parts if use_original and self.original_parts else self.parts
        return " ".join(image_format.format(part.text) if isinstance(part, ImagePart) else part.text for part in parts)

    @property
    def text(self) -> str:
        """The text for display, with each image's caption in braces."""
        return self._join_parts("{{{}}}")

    @property
    def plain_text(self) -> str:
        """The text for a dataset, with each image replaced by its caption."""
        return self._join_parts("{}")

    @property
    def model_text(self) -> str:
        """The text for an external text-only model: `plain_text`, with a renamed task's original words."""
        return self._join_parts("{}", use_original=True)

    @property
    def encoder_text(self) -> str:
        """The text encoder's input, with each image replaced by `IMAGE_PLACEHOLDER`."""
        return self._join_parts(IMAGE_PLACEHOLDER, use_original=True)

    @property
    def task_digest(self) -> str:
        """The task's identifier. It ignores the images' content and, like the text encoder, letter case."""
        return hashlib.sha256(self._join_parts("\0", use_original=True).casefold().encode()).hexdigest()[:10]

    @property
    def image_digest(self) -> str:
        """A hash of the images' content."""
        return hashlib.sha256(b"".join(image.jpeg for image in self.images)).hexdigest()[:10]
