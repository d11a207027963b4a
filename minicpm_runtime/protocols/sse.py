"""Reads and writes server-sent events."""

import re
from io import BytesIO

import msgspec

from minicpm_runtime.core.conversation import JsonObject

DONE = b"data: [DONE]\n\n"
MODEL_FIELD = re.compile(rb'"model": ?"[^"\\]*"')


class FrameBuffer:
    """Cuts a byte stream after its last whole frame, with every line ending made a line feed."""

    def __init__(self) -> None:
        self._held = bytearray()
        self._after_return = False

    def __len__(self) -> int:
        return len(self._held)

    def feed(self, data: bytes) -> bytes:
        after_return, self._after_return = self._after_return, data.endswith(b"\r")
        if after_return:
            data = data.removeprefix(b"\n")
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        searched = max(len(self._held) - 1, 0)
        self._held += data
        end = self._held.rfind(b"\n\n", searched)
        if end < 0:
            return b""
        frames = bytes(self._held[: end + 2])
        del self._held[: end + 2]
        return frames


def payloads(frames: bytes) -> tuple[bytes, bool]:
    """Returns the frames' JSON values on one line, for `decode_lines`, and whether [DONE] follows them."""
    lines = b"".join(line.removeprefix(b"data:") for line in BytesIO(frames) if line.startswith(b"data:"))
    values, done, _ = lines.partition(b"[DONE]\n")  # no line of JSON ends like this
    return values.replace(b"\n", b" "), bool(done)


def data_frame(value: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


def event_frame(event: JsonObject) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))


def with_model(frames: bytes, model: str) -> bytes:
    """Replaces the `model` field in frames. Quotes inside JSON strings are escaped, so no reply's text matches."""
    found = MODEL_FIELD.search(frames)
    ours = b'"model":' + msgspec.json.encode(model)
    return frames.replace(found[0], ours) if found and found[0] != ours else frames
