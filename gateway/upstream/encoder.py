"""Makes the body that one target will accept, from the provider table and from what the target has refused before."""

import msgspec
from cachetools import TTLCache
from msgspec import Struct

from minicpm_runtime.core.conversation import JsonObject, Request
from minicpm_runtime.core.events import Failed
from minicpm_runtime.core.stop_strings import check_stop_strings
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.settings import ClientSettings, TargetSettings
from minicpm_runtime.gateway.upstream import refusals
from minicpm_runtime.gateway.upstream.issued_signatures import IssuedSignatures
from minicpm_runtime.protocols.codec import DecodedRequest
from minicpm_runtime.protocols.workarounds import omit, read_field

REMEMBERED_MODES = 256
REMEMBERED_SECONDS = 24 * 3600  # providers add support too
OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
STOP_FIELDS = ("stop", "stop_sequences")


class Encoded(Struct, frozen=True):
    request: Request  # as the body holds it
    body: JsonObject
    dropped: list[str]  # the names of what the upstream will not honour
    replayed: bool  # whether the body is the caller's own

    @property
    def unsent_stop_strings(self) -> list[str]:
        """The stop strings at which the gateway must cut the reply itself."""
        return [] if any(name in self.body for name in STOP_FIELDS) else self.request.stop


class RequestEncoder:
    """Encodes requests for one target, and learns from its refusals."""

    def __init__(self, client: ClientSettings, target: TargetSettings) -> None:
        self.signatures = IssuedSignatures(client.rules.defers_tools)
        self._codec = client.codec
        self._target = target
        self._legacy = client.use_legacy_max_tokens
        self._provider = client.rules.for_model(target.id)
        # What the config asks for in so many words is never taken out.
        self._configured = {*target.extra_body, *(["max_tokens"] if self._legacy else [])}
        if target.reasoning_effort:
            self._configured |= {"reasoning_effort", "reasoning", "reasoning.effort"}
        self._learned = TTLCache[int, frozenset[str]](REMEMBERED_MODES, REMEMBERED_SECONDS)
        self._max_output: int | None = None

    def encode(
        self, request: Request, context: RequestContext, redacted: bool, path: str | None, refused: set[str]
    ) -> Encoded:
        """Encodes a request for an answer, or for the endpoint at `path`. `refused` comes from `learn`."""
        codec, target, dropped = self._codec, self._target, list[str]()
        own = None if redacted else self._callers_own(request, context)
        current = self.signatures.without_stale(request, edited=own is None, redacted=redacted)
        if own and (own.passthrough_only or (current is request and codec.can_replay(request, self._provider))):
            body, replayed = codec.replay_request(own, dropped), True
        else:
            request = current
            body, replayed = codec.encode_request(request, self._provider, dropped), False
        body["model"] = target.id
        if path is None:
            codec.apply_settings(body, target.extra_body, target.reasoning_effort, self._legacy)
            self._limit_output(body, dropped)
        unsupported = (
            self._provider.unsupported.union(self._learned.get(_mode(request), ()), refused) - self._configured
        )
        self._adapt(body, request, unsupported, dropped)
        if codec.counting and path == codec.counting.path:
            body = codec.counting.trim(body)
        encoded = Encoded(request, body, dropped, replayed)
        check_stop_strings(encoded.unsent_stop_strings)
        if encoded.unsent_stop_strings:  # a reply that we cut is not relayed, so each choice is a call of its own
            body.pop("n", None)
        return encoded

    def learn(self, failure: Failed, sent: Encoded, refused: set[str]) -> None:
        """Takes from a refusal whatever would change the next encoding, adding the names of features to `refused`."""
        if refusals.refuses_signature(failure):
            self.signatures.refuse(sent.request)
        elif limit := refusals.output_limit_in(failure):
            self._max_output = min(limit, self._max_output or limit)
        else:
            refused |= refusals.unsupported_in(failure, sent.body)

    def remember(self, request: Request, refused: set[str]) -> None:
        """Keeps what was learned, once the request has been accepted without it."""
        if lasting := refused - refusals.NOT_REMEMBERED:
            self._learned[_mode(request)] = self._learned.get(_mode(request), frozenset()) | lasting

    def _callers_own(self, request: Request, context: RequestContext) -> DecodedRequest | None:
        """Returns the caller's body, if it is in this protocol and the route has not edited it."""
        decoded = context.decoded
        return decoded if context.codec is self._codec and decoded and decoded.request == request else None

    def _limit_output(self, body: JsonObject, dropped: list[str]) -> None:
        for name in OUTPUT_LIMITS:
            if self._max_output and isinstance(limit := read_field(body, name), int) and limit > self._max_output:
                body[name] = self._max_output
                dropped.append("max_tokens")

    def _adapt(self, body: JsonObject, request: Request, unsupported: frozenset[str], dropped: list[str]) -> None:
        workarounds = self._codec.workarounds
        for name, workaround in workarounds.items():
            if name in unsupported:
                workaround(body, request, dropped)
        for path in (*sorted(unsupported - workarounds.keys() - refusals.ESSENTIAL), *self._target.omit_fields):
            if omit(body, path):
                dropped.append(path)
        for path, new_name in self._provider.renamed.items():
            omit(body, path, new_name)


def _mode(request: Request) -> int:
    """Identifies the settings on which support for others depends: many models take `temperature` unless they think."""
    has_both = request.sampling.temperature is not None and request.sampling.top_p is not None
    settings = request.effort, request.thinking, request.thinking_budget is None, bool(request.tools), has_both
    return hash(msgspec.json.encode(settings))
