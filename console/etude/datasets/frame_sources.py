"""Reads one camera's frames of one episode from a dataset: a segment of a video, or a column of images."""

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from PIL import Image

from etude.datasets.git_lfs import reject_lfs_pointer
from etude.datasets.parquet_io import EpisodeTable
from etude_core.errors import EtudeError
from etude_core.storage.atomic_io import fsync_path

_BROWSER_CODECS = ("h264", "av1")  # those that the episode browser can play


class FrameSource(Protocol):
    """One camera's frames of one episode."""

    @property
    def is_in_row_order(self) -> bool:
        """Whether row N has the episode's frame N."""

    def iter_frames(self) -> Iterator[np.ndarray]:
        """Yield an RGB uint8 frame [height, width, 3] for each row of the episode's table."""

    def copy_video(self, path: Path) -> bool:
        """Write the frames to the MP4 file `path` without re-encoding them. Return whether that was possible."""


@contextmanager
def open_video(path: Path, container: InputContainer | None = None) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Yield the container and its first video stream. A decoding error in the block becomes an `EtudeError`.

    A given `container` of `path` is reused, and stays open.
    """
    try:
        with nullcontext(container) if container else av.open(str(path)) as container:
            if not container.streams.video:
                raise EtudeError(f"{path} has no video stream.")
            yield container, container.streams.video[0]
    except (av.InvalidDataError, av.EOFError) as error:
        reject_lfs_pointer(path)
        raise EtudeError(f"{path} is truncated, damaged or not a video ({error.strerror}).") from error


@dataclass(frozen=True)
class VideoFrameSource:
    """The frames of the video `path` at `frame_pts`, which ascend and may repeat."""

    path: Path
    frame_pts: list[int]  # one for each row, in the stream's time base
    is_copyable: bool  # whether the frames are consecutive, at the dataset's rate
    is_in_row_order: bool  # whether row N has frame N of the episode's segment
    # An open container of `path`, for frames that need a seek. Opening one takes time in proportion to its length.
    shared_container: InputContainer | None = None

    def _seek_to_start(self, container: InputContainer, stream: VideoStream) -> None:
        """Seek to the keyframe at or before the first frame."""
        if self.shared_container or self.frame_pts[0] > (stream.start_time or 0):
            container.seek(self.frame_pts[0], stream=stream)

    def iter_frames(self) -> Iterator[np.ndarray]:
        """Yield each frame as RGB uint8 [height, width, 3]. Raise `EtudeError` if one is missing."""
        with open_video(self.path, self.shared_container) as (container, stream):
            self._seek_to_start(container, stream)
            reformatter = av.video.reformatter.VideoReformatter()
            count = 0
            for frame in container.decode(stream):
                while frame.pts == self.frame_pts[count]:
                    yield reformatter.reformat(frame, format="rgb24").to_ndarray()
                    count += 1
                    if count == len(self.frame_pts):
                        return
                if (frame.pts or 0) > self.frame_pts[count]:
                    break
            raise EtudeError(
                f"{self.path} is truncated or damaged: {count} of an episode's {len(self.frame_pts)} frames decode."
            )

    def copy_video(self, path: Path) -> bool:
        """Copy the frames' packets to `path`, and return whether they hold exactly those frames.

        Every frame is also decoded, so that damage is found now and not during training.
        """
        if not self.is_copyable:
            return False
        with open_video(self.path, self.shared_container) as (container, stream):
            self._seek_to_start(container, stream)
            all_packets = (packet for packet in container.demux(stream) if packet.size)
            packets = itertools.islice(all_packets, len(self.frame_pts))
            first = next(packets, None)
            codec_name = stream.codec_context.codec.canonical_name
            first_pts = self.frame_pts[0]
            if codec_name not in _BROWSER_CODECS or first is None or not first.is_keyframe or first.pts != first_pts:
                return False
            decoded_pts = []
            with av.open(str(path), "w", format="mp4") as output:
                output_stream = output.add_stream_from_template(stream, opaque=True)
                for packet in itertools.chain([first], packets):
                    if packet.pts is None or packet.dts is None or packet.is_corrupt:
                        return False
                    decoded_pts += [frame.pts for frame in stream.decode(packet)]
                    packet.pts -= first_pts
                    packet.dts -= first_pts
                    packet.stream = output_stream
                    output.mux(packet)
            decoded_pts += [frame.pts for frame in stream.decode(None)]
        fsync_path(path)
        return decoded_pts == self.frame_pts


def is_depth_video(path: Path) -> bool:
    """Return whether the video `path` has one channel of more than 8 bits."""
    with open_video(path) as (_, stream):
        pixel_format = stream.codec_context.format
        return bool(pixel_format and len(pixel_format.components) == 1 and pixel_format.components[0].bits > 8)


@dataclass(frozen=True)
class ParquetFrameSource:
    """PNG or JPEG files in a column of a table."""

    table: EpisodeTable
    column_name: str
    episode_index: int
    is_in_row_order: bool = True

    def _iter_images(self) -> Iterator[Image.Image]:
        for rows in self.table.iter_batches(self.episode_index, [self.column_name], batch_size=32):
            try:
                for cell in rows[self.column_name].to_pylist():
                    image = Image.open(io.BytesIO(cell if isinstance(cell, bytes) else cell["bytes"]))
                    image.load()
                    yield image
            except (OSError, TypeError, KeyError) as error:
                raise EtudeError(f"{self.table.path} has a missing or damaged image in {self.column_name}.") from error

    def is_depth_map(self) -> bool:
        """Return whether the first image has one channel of more than 8 bits."""
        return next(self._iter_images()).mode.startswith(("I", "F"))

    def iter_frames(self) -> Iterator[np.ndarray]:
        """Yield each frame as RGB uint8 [height, width, 3]. Raise `EtudeError` if one cannot be decoded."""
        return (np.asarray(image.convert("RGB")) for image in self._iter_images())

    def copy_video(self, path: Path) -> bool:
        """Return False: images must be encoded."""
        return False
