"""A prompt with pictures as text, the only form in which llama-server takes one."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.formats.tokenizer import Tokenizer
from minicpm_runtime.worker.job import Job

REST_OF_PICTURE = -1  # a picture's first token is a negative number of its own


class Speller:
    def __init__(self, tokenizer: Tokenizer, marker: str) -> None:
        self.marker = marker  # the server's secret, which stands for a picture
        self._tokenizer = tokenizer
        self._controls = frozenset(tokenizer.controls.values())
        self._lookalikes = re.compile("|".join(map(re.escape, tokenizer.controls)))

    def prompt(self, tokens: list[int], pictures: Mapping[int, str]) -> JsonObject:
        pieces = []
        for is_text, group in groupby(tokens, lambda token: token >= 0 and token not in self._controls):
            if is_text:  # the server would read a control token's spelling as that token
                pieces.append(self._lookalikes.sub(_broken, self._tokenizer.decode(list(group))))
            else:
                marks = (token for token in group if token != REST_OF_PICTURE)
                pieces += [self.marker if token < 0 else self._tokenizer.decode([token]) for token in marks]
        shown = [pictures[token] for token in tokens if token < REST_OF_PICTURE]
        return {"prompt_string": "".join(pieces), "multimodal_data": shown}

    def whole_characters(self, tokens: list[int]) -> list[int]:
        """Text cannot end inside a character, so such a last token is left to be chosen again."""
        decoder, whole = codecs.getincrementaldecoder("utf-8")("replace"), len(tokens)
        for count, token in enumerate(tokens, 1):
            decoder.decode(self._tokenizer.piece(token))
            whole = whole if decoder.getstate()[0] else count
        return tokens[:whole]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class PictureJob(Job):
    pictures: Mapping[int, str]  # in base64, by their first token
    speller: Speller


def _broken(match: re.Match[str]) -> str:
    return f"{match[0][0]}\u200b{match[0][1:]}"
