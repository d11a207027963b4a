"""The commands' own HTTP calls to the running daemon."""

import http.client
import json
from contextlib import closing
from urllib.parse import urlsplit

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.home import KEY_VARIABLE
from minicpm_runtime.core.instance import DaemonRecord

TIMEOUT_SECONDS = 30


def call_daemon(
    daemon: DaemonRecord,
    method: str,
    path: str,
    key: str,
    sent: JsonObject | None = None,
    timeout: float | None = TIMEOUT_SECONDS,
) -> JsonObject:
    """Sends a request, with `sent` as its JSON body if given, and returns the JSON reply."""
    address = urlsplit(daemon.url).netloc
    connection = http.client.HTTPConnection(address, timeout=timeout)
    if context := daemon.tls_context():
        connection = http.client.HTTPSConnection(address, timeout=timeout, context=context)
    try:
        with closing(connection):
            data = None if sent is None else json.dumps(sent, ensure_ascii=False).encode()
            connection.request(method, path, data, headers={"Authorization": f"Bearer {key}"})
            reply = connection.getresponse()
            body: JsonObject = json.load(reply)
    except (OSError, http.client.HTTPException) as error:
        raise MiniCPMError(f"the daemon at {daemon.url} does not answer: {error}; try again, or stop it") from None
    if reply.status == 401:
        raise MiniCPMError(f"the daemon refused the key; set {KEY_VARIABLE} as it was for `start`")
    if reply.status != 200:
        raise MiniCPMError(body["error"]["message"])
    return body
