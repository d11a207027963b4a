"""Decodes the video frames that the reference processor samples: one a second, or 128 spread over a longer video."""

import io
import math
import re
import struct
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer
from PIL import Image, ImageOps

from minicpm_runtime.worker.vision.layout import MediaError, Size
from minicpm_runtime.worker.vision.media_file import (
    MAX_FRAMES,
    MAX_FULL_SIZE_PIXELS,
    MAX_PIXELS,
    MediaFile,
    checked_size,
    reduction_factor,
)

MAX_SECONDS = 3600
MAX_VIDEO_PIXELS = 500_000_000_000  # over all frames: an hour of 1080p at 60 a second
_OPTIONS = {
    # FFmpeg also reads playlists, which name other files and addresses.
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,ogg,flv,asf",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_PIXELS),
}
_ASF_SIZE = re.compile(rb"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}(.{8})", re.DOTALL)  # in its file properties
_MATROSKA_SIZE = re.compile(rb"\x18\x53\x80\x67\x01(?!\xff{7})(.{7})", re.DOTALL)  # of its segment, unless live


@dataclass(frozen=True)
class Timeline:
    """A video's frame times, read from its packets, since screen recordings state no steady rate or length."""

    frames: list[int]  # timestamps, in order of showing
    keyframes: list[int]
    time_base: av.AVRational
    seconds: float

    def shown_at(self, second: float) -> int:
        return self.frames[bisect_right(self.frames, self.frames[0] + (second + 1e-6) / self.time_base) - 1]


def open_video(data: bytes) -> MediaFile:
    with _open(data) as container:
        if not container.streams.video:
            raise MediaError("is cut short, or has no video track")
        if len(data) < (stated := _declared_bytes(container.format.name, data[:4096])):
            raise MediaError(f"is cut short: it holds {len(data):,} of its {stated:,} bytes")
        stream = container.streams.video[0]
        if not stream.cctx:
            raise MediaError("is in a codec that cannot be decoded. Send it as H.264")
        stored = checked_size(stream.cctx.width, stream.cctx.height)
        timeline = _timeline(container)
    if len(timeline.frames) * stored.width * stored.height > MAX_VIDEO_PIXELS:
        raise MediaError(f"has more than the limit of {MAX_VIDEO_PIXELS:,} pixels in its frames. Send a shorter part")
    wanted = [timeline.shown_at(second) for second in sample_times(timeline.seconds)]
    [first] = _frames(data, timeline, wanted[:1])  # only a decoded frame tells its rotation
    mirrored = _is_mirrored(first)
    size = Size(first.height, first.width) if first.rotation % 180 == 90 else Size(first.width, first.height)

    def pictures(max_slices: int) -> Iterator[Image.Image]:
        for frame in _frames(data, timeline, wanted):
            factor = reduction_factor(frame.width, frame.height, max_slices)
            picture = frame.to_image(width=frame.width // factor, height=frame.height // factor)
            yield (ImageOps.flip(picture) if mirrored else picture).rotate(frame.rotation, expand=True)

    return MediaFile([size] * len(wanted), pictures, is_video=True)


def sample_times(seconds: float) -> list[float]:
    if seconds <= MAX_FRAMES:
        return list(range(max(1, math.ceil(seconds))))
    return [tenth / 10 for tenth in np.linspace(0, int(seconds / 0.1) - 1, MAX_FRAMES, dtype=int).tolist()]


def _open(data: bytes) -> InputContainer:
    return av.open(io.BytesIO(data), "r", options=_OPTIONS)


def _declared_bytes(format: str, start: bytes) -> int:
    """Returns the size that an ASF or Matroska header declares. FFmpeg does not notice when these are cut short."""
    if format == "asf" and (found := _ASF_SIZE.search(start)):
        return int.from_bytes(found[1], "little")
    if format.startswith("matroska") and (found := _MATROSKA_SIZE.search(start)):
        return found.end() + int.from_bytes(found[1], "big")
    return 0


def _timeline(container: InputContainer) -> Timeline:
    stream = container.streams.video[0]
    frames, keyframes = [], []
    end, file_end = 0, 0.0
    for packet in container.demux():
        shown = packet.dts if packet.pts is None else packet.pts
        if shown is None or packet.is_discard:
            continue
        file_end = max(file_end, float((shown + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            if packet.is_corrupt:
                raise MediaError("is damaged or cut short")
            frames.append(shown)
            keyframes += [shown] if packet.is_keyframe else []
            end = max(end, shown + (packet.duration or 0))
    if not frames or not stream.time_base:
        raise MediaError("has no frames")
    if file_end < (stated := (container.duration or 0) / av.time_base) - 1:
        raise MediaError(f"is cut short: it holds {file_end:.0f} of its {stated:.0f} seconds")
    frames.sort()
    seconds = round(float((end - frames[0]) * stream.time_base), 2)
    if seconds > MAX_SECONDS:
        raise MediaError(f"is {seconds:,.0f} seconds long, and the limit is {MAX_SECONDS:,}. Send a shorter part")
    return Timeline(frames, sorted(keyframes), stream.time_base, seconds)


def _frames(data: bytes, timeline: Timeline, wanted: list[int]) -> Iterator[av.VideoFrame]:
    """Decodes the frame on screen at each wanted timestamp."""
    with _open(data) as container:
        stream = container.streams.video[0]
        stream.cctx.options = {"max_pixels": str(MAX_PIXELS)}
        # With AUTO, each thread holds frames of its own.
        stream.cctx.thread_type = "SLICE" if stream.cctx.width * stream.cctx.height > MAX_FULL_SIZE_PIXELS else "AUTO"
        # Other containers have no index, and a seek in them may land past its target.
        can_seek = container.format.name.startswith(("mov", "matroska"))
        decoded = container.decode(stream)
        if container.format.name == "avi":
            decoded = _restamped(decoded, timeline.frames)
        frame: av.VideoFrame | None = None
        for timestamp in wanted:
            passed = bisect_right(timeline.keyframes, timestamp)
            if can_seek and frame and passed and timeline.keyframes[passed - 1] > (frame.pts or 0):
                container.seek(timeline.keyframes[passed - 1], stream=stream)
                decoded, frame = container.decode(stream), None
            while frame is None or (frame.pts or 0) < timestamp:
                frame = next(decoded, None)
                if frame is None or frame.is_corrupt:
                    raise MediaError(f"is damaged near second {float(timestamp * timeline.time_base):.0f}")
            yield frame


def _is_mirrored(frame: av.VideoFrame) -> bool:
    """Says whether the display matrix mirrors the frame. If so, flip it top to bottom before rotating it."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    return bool(a * d < b * c)


def _restamped(frames: Iterator[av.VideoFrame], timestamps: list[int]) -> Iterator[av.VideoFrame]:
    """Gives AVI frames their display times, since that container stores only decoding times."""
    for frame, timestamp in zip(frames, timestamps, strict=False):
        frame.pts = timestamp
        yield frame
