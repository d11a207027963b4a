"""Token probabilities, in the shape that both OpenAI protocols use."""

from msgspec import Struct, field

from minicpm_runtime.core.events import TokenLogprob

IMPOSSIBLE = -9999.0  # JSON has no minus infinity


class WireLogprob(Struct, omit_defaults=True):
    token: str
    logprob: float | None
    token_bytes: list[int] | None = field(default=None, name="bytes")
    top_logprobs: "list[WireLogprob] | None" = None

    def pair(self) -> tuple[bytes, float]:
        token = self.token.encode() if self.token_bytes is None else bytes(self.token_bytes)
        return token, IMPOSSIBLE if self.logprob is None else self.logprob


def _entry(token: bytes, logprob: float, top: list[WireLogprob] | None = None) -> WireLogprob:
    return WireLogprob(token.decode(errors="replace"), max(logprob, IMPOSSIBLE), list(token), top)


def to_wire(logprobs: list[TokenLogprob]) -> list[WireLogprob]:
    return [_entry(item.token, item.logprob, [_entry(*other) for other in item.top]) for item in logprobs]


def from_wire(logprobs: list[WireLogprob]) -> list[TokenLogprob]:
    return [TokenLogprob(*item.pair(), [other.pair() for other in item.top_logprobs or ()]) for item in logprobs]
