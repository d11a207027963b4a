"""Turns a prompt with pictures back into a string, the only form in which llama-server accepts pictures."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.formats.tokenizer import Tokenizer
from minicpm_runtime.worker.job import Job

PICTURE_CONTINUATION = -1  # fills a picture's place after its first token, a negative id that identifies it


class PromptStringBuilder:
    def __init__(self, tokenizer: Tokenizer, marker: str) -> None:
        self.marker = marker  # the server's secret, which stands for a picture
        self._tokenizer = tokenizer
        self._controls = frozenset(tokenizer.controls.values())
        self._control_texts = re.compile("|".join(map(re.escape, tokenizer.controls)))

    def prompt(self, tokens: list[int], pictures: Mapping[int, str]) -> JsonObject:
        """Returns the `prompt` field for these tokens: their text, and the pictures that its markers stand for."""
        pieces = []
        for is_text, group in groupby(tokens, lambda token: token >= 0 and token not in self._controls):
            if is_text:  # the server would read a control token's spelling as that token
                pieces.append(self._control_texts.sub(_with_zero_width_space, self._tokenizer.decode(list(group))))
            else:
                marks = (token for token in group if token != PICTURE_CONTINUATION)
                pieces += [self.marker if token < 0 else self._tokenizer.decode([token]) for token in marks]
        shown = [pictures[token] for token in tokens if token < PICTURE_CONTINUATION]
        return {"prompt_string": "".join(pieces), "multimodal_data": shown}

    def drop_partial_character(self, tokens: list[int]) -> list[int]:
        """Drops trailing tokens that end inside a character, which a string cannot hold. They are sampled again."""
        decoder, whole = codecs.getincrementaldecoder("utf-8")("replace"), len(tokens)
        for count, token in enumerate(tokens, 1):
            decoder.decode(self._tokenizer.piece(token))
            whole = whole if decoder.getstate()[0] else count
        return tokens[:whole]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class MultimodalJob(Job):
    pictures: Mapping[int, str]  # in base64, by their first token
    prompt_builder: PromptStringBuilder


def _with_zero_width_space(match: re.Match[str]) -> str:
    return f"{match[0][0]}\u200b{match[0][1:]}"
