"""/tokenize, which takes the fields of both llama.cpp's and vLLM's, and answers with the fields of both."""

from dataclasses import replace

import msgspec
from msgspec import Raw, Struct

from minicpm_runtime.core.conversation import JsonObject, RawPrompt
from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.core.instance import DEFAULT_ALIAS
from minicpm_runtime.core.wire import Tokens
from minicpm_runtime.protocols.chat import CHAT
from minicpm_runtime.protocols.codec import DecodedRequest
from minicpm_runtime.protocols.completions.decode import raw_request
from minicpm_runtime.protocols.parsing import FIELDS, parse

PATHS = ("/tokenize", "/v1/tokenize")


class Body(Struct):
    model: str = DEFAULT_ALIAS
    content: str | None = None  # llama.cpp's, with the next two
    add_special: bool = False
    with_pieces: bool = False
    prompt: str | None = None  # vLLM's, with the rest
    messages: Raw = Raw()
    add_special_tokens: bool = True
    return_token_strs: bool = False


BODY = msgspec.json.Decoder(Body)


def decode_request(data: bytes) -> DecodedRequest:
    body, fields = parse(BODY, data), parse(FIELDS, data)
    if body.content is not None:
        raw = RawPrompt(body.content, add_bos=body.add_special)
    elif body.prompt is not None:
        raw = RawPrompt(body.prompt, add_bos=body.add_special_tokens)
    elif body.messages:
        return CHAT.decode_request(msgspec.json.encode({**fields, "model": body.model}))
    else:
        raise InvalidRequestError("prompt: give `prompt`, `content` or `messages`", "prompt")
    return DecodedRequest(raw_request(body.model, raw), fields, [])


TOKENIZE = replace(CHAT, path=PATHS[0], decode_request=decode_request)


def encode_reply(data: bytes, tokens: Tokens, window: int | None) -> JsonObject:
    body = parse(BODY, data)
    reply: JsonObject = {"tokens": tokens.ids, "count": len(tokens.ids), "max_model_len": window}
    if body.with_pieces:
        reply["tokens"] = [{"id": token, "piece": _text_or_bytes(tokens.pieces[token])} for token in tokens.ids]
    if body.return_token_strs:
        reply["token_strs"] = [tokens.pieces[token].decode(errors="replace") for token in tokens.ids]
    return reply


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
