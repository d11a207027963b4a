"""A llama-server on loopback that answers only this process, and never outlives it."""

import http.client
import os
import secrets
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

import msgspec
import psutil

from minicpm_runtime.core.errors import DeviceError, DeviceLostError, InvalidRequestError

START_SECONDS = 300
FLAGS = (
    *("--host", "127.0.0.1", "--port", "0", "--offline", "--no-webui", "--no-slots", "--log-verbosity", "1"),
    *("--device", "none", "--fit", "off"),
)
# llama-server does not watch its input, so a shell does: the pipe closes however this process ends.
UNTIL_INPUT_CLOSES = ("sh", "-c", 'exec 3<&0; (read _ <&3; kill -9 $$) & exec "$@"', "sh")


class LlamaServer:
    def __init__(self, program: str, flags: Sequence[object], while_loading: Callable[[], None]) -> None:
        self._key = secrets.token_urlsafe()
        # Its LLAMA_ variables could open a port or write prompts to a file.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        with tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                [*UNTIL_INPUT_CLOSES, program, *FLAGS, *map(str, flags)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment | {"LLAMA_API_KEY": self._key},
            )
            self._status = psutil.Process(self._process.pid)
            deadline = time.monotonic() + START_SECONDS
            while not self._is_serving():
                if self._process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    last_lines = b" | ".join(log.read().splitlines()[-4:]).decode(errors="replace")
                    raise DeviceError(f"{program} did not start; build 9222 is known to work. It said: {last_lines}")
                while_loading()
                time.sleep(0.02)

    def post(self, path: str, body: object) -> Any:
        status, reply = self._call("POST", path, body)
        if status != 200:  # its own words may quote the prompt
            raise InvalidRequestError(f"llama-server refused the request with status {status}.")
        return reply

    def media_marker(self) -> str:
        return str(self._call("GET", "/props")[1]["media_marker"])

    def prompt_length_from_refusal(self, overlong_prompt: object) -> int:
        """Sends a prompt that is too long, and returns the token count in the server's refusal."""
        _, reply = self._call("POST", "/completion", {"prompt": overlong_prompt, "n_predict": 0})
        if not (tokens := reply.get("error", {}).get("n_prompt_tokens")):
            raise InvalidRequestError("llama-server could not read a picture.", "messages")
        return int(tokens)

    def resident_bytes(self) -> int:
        if (code := self._process.poll()) is not None:
            raise DeviceLostError(f"llama-server ended with status {code}")
        return int(self._status.memory_info().rss)

    def close(self) -> None:
        self._process.communicate()

    def _call(self, method: str, path: str, body: object = None) -> tuple[int, Any]:
        try:
            status, reply = self._send(method, path, msgspec.json.encode(body) if body else None)
        except (OSError, http.client.HTTPException) as error:
            raise DeviceLostError(f"llama-server stopped answering ({type(error).__name__})") from error
        return status, msgspec.json.decode(reply)

    def _is_serving(self) -> bool:
        """Says whether the server is up. Its port is read from the process, so no other listener is mistaken for it."""
        with suppress(psutil.Error, OSError, StopIteration):
            sockets = self._status.net_connections("tcp4")
            self._port = next(socket.laddr.port for socket in sockets if socket.status == psutil.CONN_LISTEN)
            return self._send("GET", "/health")[0] == 200
        return False

    def _send(self, method: str, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        """Makes one HTTP request, with http.client because that follows no redirect and no proxy variable."""
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.read()
