"""A file's chat template, rendered to marked text.

The control tokens in the template's own strings are replaced by marks that no caller can guess. Only marks become
control tokens, and only marks match when the template looks for a tag, so whatever else reaches it stays text.
"""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.errors import InvalidRequestError, ModelFileError
from minicpm_runtime.worker.chat.sandbox import SandboxedTemplate, TemplateRefusalError
from minicpm_runtime.worker.chat.tokenizer import Tokenizer

_CONVERSATION_LIMITS = (1 << 27, 5.0)  # characters built and seconds of processor time
_PROBE_LIMITS = (1 << 21, 1.0)
_CALL_SEPARATOR = "<tool_sep>"  # MiniCPM5's template loses the text after it


class ChatTemplate:
    def __init__(self, source: Any, tokenizer: Tokenizer) -> None:
        if not isinstance(source, str) or not source.strip():
            raise ModelFileError("The file has no chat template. Use a chat or instruct model.")
        self._tokenizer = tokenizer
        self._secret = f"\x01{secrets.randbits(96)}:"  # ASCII, so that a prompt keeps one byte a character
        self._marks = re.compile(rf"{self._secret}(\d+);")
        longest_first = sorted(tokenizer.controls, key=len, reverse=True)
        self._controls = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        named = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        self._constants = {name: "" if token is None else self.mark_of(token) for name, token in named.items()}
        with self._blame():
            self._template = SandboxedTemplate(source, self._rewrite)

    def mark_of(self, token: int) -> str:
        return f"{self._secret}{token};"

    def mark(self, trusted: str) -> str:
        """Lets the control tokens in our own text count as such."""
        return self._controls.sub(lambda match: self.mark_of(self._tokenizer.controls[match[0]]), trusted)

    def unmark(self, marked: str) -> str:
        return self._marks.sub(lambda match: self._tokenizer.decode([int(match[1])]), marked)

    def render(self, messages: list[JsonObject], **variables: Any) -> str:
        with self._blame(except_for=RecursionError):  # the probes did not recurse, so the request's nesting did it
            return self._template.render({**self._constants, "messages": messages, **variables}, *_CONVERSATION_LIMITS)

    def probe(self, messages: list[JsonObject], **variables: Any) -> str:
        """Renders a short conversation of ours, under tight limits. Empty if the template declines it."""
        with self._blame():
            try:
                marked = self._template.render({**self._constants, "messages": messages, **variables}, *_PROBE_LIMITS)
            except TemplateRefusalError:
                return ""
        if unmarked := self._controls.search(marked):
            raise ModelFileError(f"The chat template is refused: it builds the control token {unmarked[0]} from parts.")
        return marked

    def encode_all(self, marked_texts: list[str]) -> list[list[int]]:
        splits = [self._marks.split(marked) for marked in marked_texts]
        plain = iter(self._tokenizer.encode_all([text for split in splits for text in split[::2]]))
        encoded = []
        for split in splits:
            tokens = next(plain)
            for control in split[1::2]:
                tokens += [int(control), *next(plain)]
            encoded.append(tokens)
        return encoded

    def encode(self, marked: str) -> list[int]:
        return self.encode_all([marked])[0]

    def _rewrite(self, text: str) -> str:
        return self._secret + text if text == _CALL_SEPARATOR else self.mark(text)

    @contextmanager
    def _blame(self, except_for: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except TemplateRefusalError as error:
            reason = self.unmark(str(error)).replace(self._secret, "")
            raise InvalidRequestError(f"The model's chat template says: {reason}", "messages") from error
        except except_for:
            raise
        except Exception as error:  # a template can provoke any exception
            reason = self.unmark(str(error)).replace(self._secret, "")[:300]
            raise ModelFileError(f"The chat template is refused: {reason}. Use a file with another one.") from error
