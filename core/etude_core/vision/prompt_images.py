"""Converts a user's image file to the small JPEG that an instruction stores, and decodes that JPEG."""

import io
import warnings

import numpy as np
from PIL import Image, ImageCms, ImageOps

from etude_core.errors import EtudeError

MAX_IMAGE_SIZE_PX = 160  # of the longer side
MIN_IMAGE_SIZE_PX = 8  # of the shorter side
MAX_FILE_BYTES = 50 * 2**20
MAX_PIXELS = 80 * 10**6
SUPPORTED_FORMATS = ("JPEG", "PNG", "HEIF", "WEBP", "AVIF", "BMP", "GIF", "TIFF")


def encode_jpeg(image: np.ndarray) -> bytes:
    """Encode `image`, RGB uint8 [height, width, 3], shrinking it to at most `MAX_IMAGE_SIZE_PX`."""
    (resized := Image.fromarray(image)).thumbnail((MAX_IMAGE_SIZE_PX, MAX_IMAGE_SIZE_PX), Image.Resampling.LANCZOS)
    resized.save(content := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return content.getvalue()


def _normalize_image(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, convert to sRGB, and composite transparency onto white."""
    image.draft("RGB", (2 * MAX_IMAGE_SIZE_PX, 2 * MAX_IMAGE_SIZE_PX))
    profile = image.info.get("icc_profile")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grayscale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    is_color = image.mode.startswith("RGB")
    image = image.convert("RGBA")
    image.thumbnail((2 * MAX_IMAGE_SIZE_PX, 2 * MAX_IMAGE_SIZE_PX))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if profile and is_color:
        ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), inPlace=True)
    return image


def convert_to_prompt_jpeg(content: bytes, name: str) -> bytes:
    """Convert a file's `content`, in one of `SUPPORTED_FORMATS`, to an instruction's JPEG. Errors cite `name`."""
    import pi_heif  # slow to import, and needed only here

    pi_heif.register_heif_opener()
    size_error = EtudeError(f"{name} is too large; the limits are {MAX_FILE_BYTES // 2**20} MB and 80 million pixels.")
    if len(content) > MAX_FILE_BYTES:
        raise size_error
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(io.BytesIO(content), formats=SUPPORTED_FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise size_error
            normalized = _normalize_image(image)
    except Image.DecompressionBombError:
        raise size_error from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, ImageCms.PyCMSError) as error:
        raise EtudeError(f"{name} is damaged, or is not one of {', '.join(SUPPORTED_FORMATS)}.") from error
    if min(normalized.size) < MIN_IMAGE_SIZE_PX:
        raise EtudeError(f"{name} is too small or too narrow to show an object.")
    return encode_jpeg(np.asarray(normalized))


def decode_jpeg(jpeg: bytes) -> np.ndarray:
    """Decode an instruction's JPEG to RGB uint8 [height, width, 3]."""
    try:
        with Image.open(io.BytesIO(jpeg), formats=("JPEG",)) as image:
            if max(image.size) <= MAX_IMAGE_SIZE_PX:
                return np.asarray(image.convert("RGB"))
    except OSError, Image.DecompressionBombError:
        pass
    raise EtudeError("An image of the instruction is missing or corrupt.")
