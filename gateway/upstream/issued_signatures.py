"""Remembers the signatures that one upstream issued, to keep from it those that it would refuse."""

import hashlib
from collections.abc import Iterable

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from minicpm_runtime.core.conversation import Message, Part, Reasoning, Request
from minicpm_runtime.protocols import signatures

REMEMBERED_SIGNATURES = 65_536
REFUSED = b""  # stands for the prompt of a signature that the upstream has refused


class IssuedSignatures:
    """Removes the signatures that an upstream would no longer accept.

    Claude binds a signature to the whole prompt before it. Masking a new value or compressing changes that prompt.
    Reasoning loses its signature here, and the encoders then leave it out. The same history always loses the same ones,
    so the signatures that are issued afterwards stay valid.
    """

    def __init__(self, defers_tools: bool) -> None:
        self._defers_tools = defers_tools
        self._prompts = LRUCache[bytes, bytes](REMEMBERED_SIGNATURES)  # digests of a signature and of its prompt

    def record(self, issued: Iterable[str], request: Request) -> None:
        """Notes the signatures in a reply to this request."""
        prompt = self._digest_of_tools(request)
        for message in request.messages:
            prompt.update(msgspec.json.encode(message))
        self._prompts.update({_key(signature): prompt.digest() for signature in issued})

    def refuse(self, request: Request) -> None:
        """Notes that the upstream refused a signature of this request. Its error does not reliably say which."""
        self._prompts.update({_key(signature): REFUSED for signature in signatures.in_request(request)})

    def without_stale(self, request: Request, *, edited: bool, redacted: bool) -> Request:
        """Returns the request without the signatures that would be refused, or itself if there is none.

        A request that we have not `edited` is left to the upstream's own check. In a `redacted` one, signatures are not
        scanned, so those in Chat's forms leave only if this upstream is known to have issued them.
        """
        if not any(signatures.in_request(request)):
            return request
        prompt, messages = self._digest_of_tools(request), list[Message]()

        def is_stale(part: Part) -> bool:
            if not isinstance(part, Reasoning) or not part.signature:
                return False
            recorded = self._prompts.get(_key(part.signature))
            if recorded is None:
                return redacted and part.signature.startswith(signatures.CHAT_ISSUERS)
            is_bound = edited and part.signature.startswith(signatures.BOUND_TO_PROMPT)
            return recorded == REFUSED or (is_bound and recorded != prompt.digest())

        for message in request.messages:
            parts = [replace(part, signature=None) if is_stale(part) else part for part in message.parts]
            messages.append(replace(message, parts=parts))
            if edited:
                prompt.update(msgspec.json.encode(messages[-1]))
        return request if messages == request.messages else replace(request, messages=messages)

    def _digest_of_tools(self, request: Request) -> "hashlib._Hash":
        listed = [tool for tool in request.tools if not (tool.deferred and self._defers_tools)]
        return hashlib.sha256(msgspec.json.encode(listed))


def _key(signature: str) -> bytes:
    return hashlib.sha256(signature.encode()).digest()
