"""Renders a GGUF file's chat template so that message text can never become a control token.

The control tokens in the template's own strings are replaced by marks that no caller can guess. Only marks become
control tokens, and only marks match when the template looks for a tag, so whatever else reaches it stays text.
"Marked text" is a string that holds such marks.
"""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.errors import InvalidRequestError, ModelFileError
from minicpm_runtime.formats.jinja_sandbox import RenderBudget, SandboxedTemplate, TemplateRefusalError
from minicpm_runtime.formats.tokenizer import Tokenizer

_CONVERSATION_BUDGET = RenderBudget(characters=1 << 27, cpu_seconds=5.0)
_PROBE_BUDGET = RenderBudget(characters=1 << 21, cpu_seconds=1.0)
_CALL_SEPARATOR = "<tool_sep>"  # MiniCPM5's template loses the text after it

SAMPLE_QUESTION: JsonObject = {"role": "user", "content": "question"}
_SAMPLE_ANSWER: JsonObject = {"role": "assistant", "content": "probe answer"}
_SAMPLE_TOOL: JsonObject = {
    "name": "probe",
    "description": "A tool.",
    "parameters": {"type": "object", "properties": {}},
}
_SAMPLE_CALL: JsonObject = {
    "id": "probe0001",
    "type": "function",
    "function": {"name": "probe", "arguments": {"key": "text"}},
}


class ChatTemplate:
    """A chat template, tried on sample conversations. Raises ModelFileError if it is broken or hostile."""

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
        with self._translate_errors():
            self._template = SandboxedTemplate(source, self._rewrite)
        self._probe([{"role": "system", "content": "rules"}, SAMPLE_QUESTION], add_generation_prompt=True)
        self.end_of_turn = self._find_end_of_turn()
        for thinking in (True, False):
            self._probe([SAMPLE_QUESTION], add_generation_prompt=True, enable_thinking=thinking)
        self.sample_tool_call = self._render_sample_tool_call()  # shows which tool call format the model writes

    def mark_of(self, token: int) -> str:
        return f"{self._secret}{token};"

    def mark(self, trusted: str) -> str:
        """Replaces the control tokens in trusted text with their marks."""
        return self._controls.sub(lambda match: self.mark_of(self._tokenizer.controls[match[0]]), trusted)

    def unmark(self, marked: str) -> str:
        """Replaces each mark with its control token's text."""
        return self._marks.sub(lambda match: self._tokenizer.decode([int(match[1])]), marked)

    def render(self, messages: list[JsonObject], **variables: Any) -> str:
        """Renders a conversation to marked text."""
        with self._translate_errors(except_for=RecursionError):  # caused by the request's nesting
            return self._template.render({**self._constants, "messages": messages, **variables}, _CONVERSATION_BUDGET)

    def _probe(self, messages: list[JsonObject], **variables: Any) -> str:
        """Renders a sample conversation within a small budget. Returns nothing if the template declines it."""
        with self._translate_errors():
            try:
                marked = self._template.render({**self._constants, "messages": messages, **variables}, _PROBE_BUDGET)
            except TemplateRefusalError:
                return ""
        if unmarked := self._controls.search(marked):
            raise ModelFileError(f"The chat template is refused: it builds the control token {unmarked[0]} from parts.")
        return marked

    def encode_all(self, marked_texts: list[str], limit: int | None = None) -> list[list[int]]:
        """Tokenises marked texts in one batch. Each mark becomes its control token. `limit` is the tokenizer's."""
        splits = [self._marks.split(marked) for marked in marked_texts]
        plain = iter(self._tokenizer.encode_all([text for split in splits for text in split[::2]], limit))
        encoded = []
        for split in splits:
            tokens = next(plain)
            for control in split[1::2]:
                tokens += [int(control), *next(plain)]
            encoded.append(tokens)
        return encoded

    def encode(self, marked: str) -> list[int]:
        return self.encode_all([marked])[0]

    def _find_end_of_turn(self) -> int:
        """Returns the control token that the template puts after an assistant's message."""
        marked = self._probe([SAMPLE_QUESTION, _SAMPLE_ANSWER], add_generation_prompt=False)
        if SAMPLE_QUESTION["content"] not in marked or _SAMPLE_ANSWER["content"] not in marked:
            raise ModelFileError("The chat template is refused: it does not show the conversation to the model.")
        controls = set(self._tokenizer.controls.values())
        after = self.encode(marked.rpartition(_SAMPLE_ANSWER["content"])[2])
        end = next((token for token in after if token in controls), self._tokenizer.eos)
        if end is None:
            raise ModelFileError("Neither the file nor its chat template names a token that ends a reply.")
        return end

    def _render_sample_tool_call(self) -> str:
        result = {"role": "tool", "tool_call_id": _SAMPLE_CALL["id"], "content": "result"}
        messages = [SAMPLE_QUESTION, _SAMPLE_ANSWER | {"tool_calls": [_SAMPLE_CALL]}, result]
        tools = [{"type": "function", "function": _SAMPLE_TOOL}]
        return self.unmark(self._probe(messages, tools=tools, add_generation_prompt=True))

    def _rewrite(self, text: str) -> str:
        return self._secret + text if text == _CALL_SEPARATOR else self.mark(text)

    @contextmanager
    def _translate_errors(self, except_for: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """Reports the template's own refusal as a bad request, and any other exception as a bad file."""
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
