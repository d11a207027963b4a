"""A Chat upstream with canned answers: `mock_upstream.py PORT`.

A stream comes in one write, as one HTTP chunk under /joined and as one for each frame under /framed.
Under /padded each frame also ends in random letters, as OpenAI's do.
Under /paced it comes a frame at a time, as from a model.
"""

import asyncio
import json
import re
import secrets
import sys

import uvloop
from workloads import BURST_CHUNKS, LAST_WORD, WORDS

HEAD = {"id": "chatcmpl-0123456789abcdef", "created": 1700000000, "model": "mock"}
USAGE = {"prompt_tokens": 20, "completion_tokens": BURST_CHUNKS, "total_tokens": 20 + BURST_CHUNKS}
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
CONTENT_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def frames(count):
    words = [f" {WORDS[number % len(WORDS)]}" for number in range(count - 1)] + [f" {LAST_WORD}"]
    choices = [{"index": 0, "delta": {"content": word}, "finish_reason": None} for word in words]
    choices[0]["delta"]["role"] = "assistant"
    choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
    chunks = [*({"choices": [choice]} for choice in choices), {"choices": [], "usage": USAGE}]
    texts = [
        json.dumps({**HEAD, "object": "chat.completion.chunk", **chunk}, separators=(",", ":")) for chunk in chunks
    ]
    return [f"data: {text}\n\n".encode() for text in (*texts, "[DONE]")]


def padded(frame):
    return frame.replace(b"}\n\n", b',"obfuscation":"%b"}\n\n' % secrets.token_hex(4).encode())


def http_chunks(pieces):
    return [b"%x\r\n%b\r\n" % (len(piece), piece) for piece in (*pieces, b"")]


def whole():
    choice = {"index": 0, "message": {"role": "assistant", "content": f"Hello. {LAST_WORD}"}, "finish_reason": "stop"}
    body = json.dumps({**HEAD, "object": "chat.completion", "choices": [choice], "usage": USAGE}).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


WHOLE = whole()
BURSTS = {
    b"joined": STREAM_HEAD + b"".join(http_chunks([b"".join(frames(BURST_CHUNKS))])),
    b"framed": STREAM_HEAD + b"".join(http_chunks(frames(BURST_CHUNKS))),
    b"padded": STREAM_HEAD + b"".join(http_chunks(map(padded, frames(BURST_CHUNKS)))),
}
PACED = http_chunks(frames(50))


async def serve(reader, writer):
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(CONTENT_LENGTH.search(head)[1]))
            if b'"stream":true' not in body and b'"stream": true' not in body:
                writer.write(WHOLE)
            elif head.startswith(b"POST /paced"):
                writer.write(STREAM_HEAD)
                for chunk in PACED[:50]:
                    writer.write(chunk)
                    await asyncio.sleep(0.002)
                writer.write(b"".join(PACED[50:]))
            else:
                writer.write(BURSTS[head.split(b"/", 2)[1]])
    except (asyncio.IncompleteReadError, ConnectionError, RuntimeError):
        writer.close()


async def main(port):
    server = await asyncio.start_server(serve, "127.0.0.1", port, limit=1 << 22)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
