"""Images in instructions: file formats, brace syntax, localization, automatic crops, and export and import."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from PIL import Image

from etude.cli.instruction_parser import format_instruction, parse_instruction
from etude.reporting.crop_gallery import render_crop_gallery
from etude_core.encoders.runtime import Encoders
from etude_core.encoders.visual_grounding import ObjectLocalizer
from etude_core.errors import EtudeError
from etude_core.schema.instruction import ImagePart, Instruction, TextPart
from etude_core.storage.workspace import Workspace
from etude_core.vision import prompt_images
from etude_policy.annotation.noun_phrases import find_object_phrases
from etude_policy.annotation.object_crops import CropAnnotator, _CameraDetections, _compute_task_change_mask
from tests.support.factories import make_start_command, write_episode
from tests.support.in_process_cli import etude

RED = (220, 30, 30)
BLUE = (30, 30, 220)


def encode_image_file(image, image_format, **options):
    image.save(content := io.BytesIO(), image_format, **options)
    return content.getvalue()


def make_portrait_image():
    """Red above blue."""
    return Image.fromarray(np.repeat(np.array([[RED] * 300, [BLUE] * 300], np.uint8), 200, 0))


def make_color_image_part(color):
    return ImagePart(
        "", prompt_images.encode_jpeg(np.pad(np.full((30, 30, 3), color, np.uint8), [(8, 8), (8, 8), (0, 0)]))
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "rotation_deg"), [(1, 0), (3, 180), (6, 90), (8, 270)])
def test_exif_orientation_is_applied(image_format, orientation, rotation_deg):
    (exif := Image.Exif())[0x0112] = orientation
    decoded = prompt_images.decode_jpeg(
        prompt_images.convert_to_prompt_jpeg(
            encode_image_file(make_portrait_image().rotate(rotation_deg, expand=True), image_format, exif=exif), "photo"
        )
    )
    assert decoded.shape == (160, 120, 3)
    assert decoded[[10, 150], 60].astype(int) == pytest.approx(np.array([RED, BLUE]), abs=8)


def test_transparency_becomes_white_and_metadata_is_removed():
    assert (
        prompt_images.decode_jpeg(
            prompt_images.convert_to_prompt_jpeg(encode_image_file(Image.new("RGBA", (20, 20)), "PNG"), "")
        ).min()
        > 250
    )
    (exif := Image.Exif())[0x013B] = "somebody"
    assert b"somebody" not in prompt_images.convert_to_prompt_jpeg(
        encode_image_file(make_portrait_image(), "JPEG", exif=exif), ""
    )


def make_oversized_png():
    png = encode_image_file(make_portrait_image(), "PNG")
    header = b"IHDR" + struct.pack(">II", 10_000, 10_000) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize("command", ["record", "demo"])
@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (None, "is not a file"),
        (b"", "is damaged"),
        (encode_image_file(make_portrait_image(), "JPEG")[:900], "is damaged"),
        (make_oversized_png(), "too large"),
        (encode_image_file(Image.new("RGB", (4, 4)), "PNG"), "too small"),
    ],
    ids=["missing", "empty", "truncated", "oversized", "tiny"],
)
def test_invalid_image_is_reported_before_any_service_starts(tmp_path, command, content, expected_error):
    etude(tmp_path, "init", "sim")
    if content is not None:
        (tmp_path / "mug.jpg").write_bytes(content)
    with pytest.raises(EtudeError, match=f"mug.jpg.* {expected_error}"):
        etude(tmp_path, command, "--instruction", f"lift {{{tmp_path}/mug.jpg}}")
    assert not (tmp_path / "logs").exists()


@given(st.lists(st.text("a{} <é", min_size=1).map(lambda text: TextPart(f"x{text}")), min_size=1, max_size=4))
def test_formatted_instruction_round_trips(texts):
    instruction = Instruction.from_parts([part for text in texts for part in (text, ImagePart("", b"jpeg"))])
    assert (
        parse_instruction(
            format_instruction(instruction), load_image=lambda number: instruction.images[int(number) - 1]
        )
        == instruction
    )


@pytest.mark.parametrize(
    ("raw_text", "expected_error"), [("lift {mug", "lone {"), ("lift }", "lone }"), ("lift { }", "empty")]
)
def test_unbalanced_or_empty_braces_are_rejected(raw_text, expected_error):
    with pytest.raises(EtudeError, match=expected_error):
        parse_instruction(raw_text)


def test_localizer_finds_each_object(tiny_encoder, tmp_path):
    frame = np.zeros((240, 320, 3), np.uint8)
    frame[40:80, 60:100] = RED
    frame[160:200, 220:260] = BLUE
    instruction = Instruction.from_parts(
        [TextPart("put"), make_color_image_part(BLUE), TextPart("on"), make_color_image_part(RED)]
    )
    object_positions = ObjectLocalizer(Encoders(tiny_encoder, tmp_path, "cpu")).locate_objects(instruction, [frame])
    assert object_positions[:, 0] == pytest.approx(np.array([[0.25, 0.25], [-0.25, -0.25]]), abs=0.05)


def test_object_phrases_exclude_locations():
    phrases = find_object_phrases("Put The red mug on a plate near the left edge")
    assert [name for _, _, name in phrases] == ["red mug", "plate"]


@pytest.mark.parametrize(("scores", "expected_box"), [([0.5, 0.3], [20, 20, 30, 30]), ([0.5, 0.1], None)])
def test_crop_requires_a_change_during_the_episode(scores, expected_box):
    """The first box contains the arm, which leaves it in the second frame."""
    frames = np.zeros((3, 40, 40, 3), np.uint8)
    boxes = np.array([[0, 0, 10, 10], [20, 20, 30, 30]])
    frames[0, :10, :10] = frames[:2, 20:30, 20:30] = 200
    detections = _CameraDetections(
        camera="eye",
        first_frame=frames[0],
        change_mask=_compute_task_change_mask(list(frames)),
        scores=np.array(scores)[:, None],
        boxes=boxes,
    )
    detection = CropAnnotator._find_verified_box(detections, 0)
    assert (detection and detection[1].tolist()) == expected_box


def test_images_and_crops_survive_export_and_a_crop_can_be_rejected(tmp_path):
    store = Workspace(tmp_path / "w").episodes
    image_instruction = Instruction.from_parts([TextPart("push <b>"), make_color_image_part(RED)])
    write_episode(
        store,
        "given",
        [1.0] * 8,
        start_command=replace(make_start_command("demonstration"), instruction=image_instruction),
    )
    write_episode(store, "words", [0.5] * 8, start_command=make_start_command("demonstration"))
    store.set_image_instruction(
        "words",
        cropped := Instruction.from_parts(
            [TextPart("move to"), replace(make_color_image_part(BLUE), text="the right")]
        ),
    )
    gallery_html = render_crop_gallery(store.list_summaries())
    assert (gallery_html.count("<img"), "<b>" in gallery_html) == (2, False)

    etude(tmp_path / "w", "export", tmp_path / "dataset")
    etude(tmp_path / "again", "import", tmp_path / "dataset")
    imported = [summary.instructions for summary in Workspace(tmp_path / "again").episodes.list_summaries()]
    assert imported == [[image_instruction], [make_start_command().instruction, cropped]]
    assert etude(tmp_path / "w", "illustrate", "--reject", "words")["illustrated"] == 0
