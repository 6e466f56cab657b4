"""RGB frames to and from H.264 video."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Interpolation

from etude_core.errors import DamagedFileError
from etude_core.storage.atomic_io import RetryingFileWriter, WriteRetryPolicy, fsync_path, write_without_retry

# FFmpeg's default conversion from YUV truncates, which makes frames a gray level darker than the live ones.
_UNBIASED_CONVERSION = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


class VideoWriter:
    """Writes fragmented MP4, which stays playable up to its last fragment if the writer is killed."""

    def __init__(
        self,
        path: Path,
        width: int,
        height: int,
        rate_hz: float,
        keyframe_interval: int = 30,
        retry_policy: WriteRetryPolicy = write_without_retry,
    ) -> None:
        self._path = path
        self._file = RetryingFileWriter(path, retry_policy)
        self._container = av.open(self._file, "w", format="mp4", options={"movflags": "frag_keyframe+empty_moov"})
        options = {
            "preset": "superfast",
            "tune": "zerolatency",
            "crf": "16",
            "g": str(keyframe_interval),
            "threads": "1",
        }
        self._stream = self._container.add_stream("libx264", Fraction(rate_hz).limit_denominator(1000), options)
        codec = self._stream.codec_context
        codec.width = width
        codec.height = height
        codec.pix_fmt = "yuv420p"
        self._last_pts = -1

    def add_frame(self, image: np.ndarray, tick_index: int) -> None:
        """Encode `image`, RGB uint8 [height, width, 3], at the time of `tick_index`.

        Frames with the same `tick_index` are all kept, one tick apart.
        """
        frame = av.VideoFrame.from_ndarray(image, format="rgb24")
        frame.pts = self._last_pts = max(tick_index, self._last_pts + 1)
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        """Flush the video to disk, or delete it if it has no frames."""
        self._container.mux(self._stream.encode())
        self._container.close()
        self._file.close()
        if self._last_pts >= 0:
            fsync_path(self._path)
        else:
            self._path.unlink()


def read_video(path: Path) -> Iterator[np.ndarray]:
    """Yield each frame as RGB uint8 [height, width, 3]."""
    try:
        with av.open(str(path)) as container:
            for frame in container.decode(video=0):
                yield frame.to_ndarray(format="rgb24", interpolation=_UNBIASED_CONVERSION)
    except av.FFmpegError as error:
        raise DamagedFileError(f"{path} cannot be decoded: {error.strerror}.") from error
    except IndexError as error:
        raise DamagedFileError(f"{path} has no video stream.") from error


def has_frame_count(path: Path, frame_count: int) -> bool:
    """Return whether `path` holds `frame_count` complete frames. It is decoded only if its packet count differs."""
    try:
        with av.open(str(path)) as container:
            is_corrupt = [packet.is_corrupt for packet in container.demux(video=0) if packet.size]
        return not any(is_corrupt) and (
            len(is_corrupt) == frame_count or sum(1 for _ in read_video(path)) == frame_count
        )
    except av.FFmpegError, IndexError, DamagedFileError:
        return False
