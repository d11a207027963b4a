"""A model hub on loopback that can misbehave."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from minicpm_runtime.core.profile import Profile
from minicpm_runtime.manifests import Entry, Pin

COMMIT = "c0ffee".ljust(40, "0")


@dataclass
class MockHub:
    """Serves `files` at /REPO/resolve/REVISION/NAME for any repository, and at /NAME."""

    files: dict[str, bytes] = field(default_factory=dict)
    url: str = ""
    drop_at_percent: int | None = None  # never sends a byte past this point of a file
    bytes_per_request: int | None = None
    ignore_range: bool = False
    flip_one_byte: bool = False
    status: int | None = None
    redirect_to: str | None = None
    requests: list = field(default_factory=list)  # (path, headers)
    sent: int = 0

    def entry(self, *names, **fields):
        """A manifest entry that pins these files."""
        pins = [Pin(name, len(self.files[name]), hashlib.sha256(self.files[name]).hexdigest()) for name in names]
        return Entry(**{"repo": "test/model", "revision": COMMIT, "files": tuple(pins), "profile": Profile()} | fields)

    def listing(self):
        siblings = [
            {
                "rfilename": name,
                "size": len(data),
                "blobId": hashlib.sha1(data).hexdigest(),
                "lfs": {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
                if name.endswith((".gguf", ".safetensors"))
                else None,
            }
            for name, data in self.files.items()
        ]
        return {"id": "test/model", "sha": COMMIT, "siblings": siblings}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append((path, self.headers))
        name = re.sub(r"^/([^/]+/[^/]+/resolve/[^/]+/)?", "", path)
        if hub.status:
            self._reply(hub.status)
        elif path.startswith("/api/models/"):
            self._reply(200, json.dumps(hub.listing()).encode())
        elif name not in hub.files:
            self._reply(404)
        elif hub.redirect_to:
            self._reply(302, headers={"Location": f"{hub.redirect_to}/{name}"})
        else:
            self._send_file(hub, hub.files[name])

    def _send_file(self, hub, data):
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if hub.flip_one_byte:
            data = data[:-1] + bytes([data[-1] ^ 1])
        wanted = None if hub.ignore_range else re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        first, last = (int(wanted[1]), int(wanted[2] or len(data) - 1)) if wanted else (0, len(data) - 1)
        if wanted:
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        body = data[first : last + 1]
        cut = hub.bytes_per_request
        if hub.drop_at_percent is not None:
            cut = max(0, len(data) * hub.drop_at_percent // 100 - first)
        hub.sent += len(body[:cut])
        self._reply(206 if wanted else 200, body, headers, cut)

    def _reply(self, status, body=b"", headers=None, cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body[:cut])

    def log_message(self, *arguments):
        pass


@contextmanager
def running_hub(**settings):
    """Point a subprocess at it with HF_ENDPOINT, and this process with huggingface_hub.constants.ENDPOINT."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = MockHub(url=f"http://127.0.0.1:{server.server_port}", **settings)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
