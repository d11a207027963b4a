"""A model's chat format: its tokenizer, chat template, stop tokens, thinking tags and tool call format."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from minicpm_runtime.core.conversation import JsonObject, Message, RawPrompt, Request, ToolCall
from minicpm_runtime.core.errors import ContextOverflowError, InvalidRequestError, MiniCPMError
from minicpm_runtime.core.profile import Profile
from minicpm_runtime.core.validation import walk
from minicpm_runtime.formats.chat_template import SAMPLE_QUESTION, ChatTemplate
from minicpm_runtime.formats.tokenizer import Tokenizer
from minicpm_runtime.worker.chat.grammar import GrammarCompiler
from minicpm_runtime.worker.chat.json_calls import JsonCallFormat
from minicpm_runtime.worker.chat.markup_calls import MarkupCallFormat, VisionMarkupCallFormat
from minicpm_runtime.worker.chat.messages import template_messages
from minicpm_runtime.worker.chat.tokenization_cache import Prompt, TokenizationCache
from minicpm_runtime.worker.chat.tools import ToolCallFormat, ToolSet

MAX_PROMPT_CHARACTERS = 4 << 20  # 32 characters for each token of a 131,072-token window
_TYPICAL_CHARACTERS_PER_TOKEN = 4

# These also stop a reply, since a model that opens another turn has finished its own.
_TURN_BOUNDARY_TOKENS = ("<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>")
_FILL_IN_TOKENS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
)
_MAX_SCHEMA_CHARACTERS = 8000  # of a longer output schema, only the descriptions are shown
_SCHEMA_HEADING = "Give your answer as JSON that fits this schema:\n"


@dataclass(frozen=True, slots=True)
class ThinkTags:
    """The tokens that open and close reasoning, and the whitespace that is forced around the closing one."""

    open: int
    close: int
    before_close: list[int]
    after_close: list[int]


class ChatFormat:
    """Builds prompts for one model. Raises ModelFileError for an unsupported or broken tokenizer or template."""

    def __init__(self, metadata: Mapping[str, Any], profile: Profile | None = None) -> None:
        self.profile = profile or Profile()
        self.tokenizer = Tokenizer(metadata)
        self.template = ChatTemplate(metadata.get("tokenizer.chat_template"), self.tokenizer)
        controls = self.tokenizer.controls
        end_of_turn = self.template.end_of_turn
        boundaries = {controls[text] for text in _TURN_BOUNDARY_TOKENS if text in controls}
        self.stop_ids = frozenset({end_of_turn, *boundaries, *self.tokenizer.declared_stops, *self.profile.stop_ids})
        self.think = self._find_think_tags()
        self.call_format = self._detect_call_format()
        self.opener_ids = [controls[tag] for tag in self.call_format.openers if tag in controls]  # if any are tokens
        tags = [controls[tag] for tag in self.call_format.tags if tag in controls]
        # The tokens that can end a string value, in JSON or in markup.
        self.string_closers = [*tags, *(token for text in '"]>' for token in self.tokenizer.encode(text))]
        self.grammars = GrammarCompiler(self.tokenizer, self.stop_ids, self.call_format.tags)
        self._tokenization_cache = TokenizationCache(self.template, end_of_turn)

    def prompt(self, request: Request, window: int | None = None) -> Prompt:
        """Renders and tokenises a request. With `window`, one that is far too long is refused before all that work."""
        if request.raw:
            return self._raw_prompt(request.raw, window)
        fewest_tokens = len(request.messages) + sum(not tool.deferred for tool in request.tools)
        if window and fewest_tokens > window:
            raise ContextOverflowError(fewest_tokens, window)
        tool_set = ToolSet(request)
        parts = (part for message in request.messages for part in message.parts)
        arguments = sum(len(part.arguments) for part in parts if isinstance(part, ToolCall))
        _check_size(arguments, window)  # before they are parsed
        messages = template_messages(request.messages)
        _check_size(arguments + sum(len(message["content"]) for message in messages), window)
        prefill_text = messages.pop()["content"] if continues_final_message(request) else ""
        if not tool_set.call_required:
            messages = _with_output_schema(messages, request)
        # tool_choice "none" bans the opener token. Where the opener is plain text, it hides the tools instead.
        tools = tool_set.definitions() if tool_set.callable or self.opener_ids else []
        thinking = wants_thinking(request)
        switch = {} if thinking is None else {"enable_thinking": thinking}
        marked = self._render(messages, tools, add_generation_prompt=True, **switch) + prefill_text
        return self._encode(marked, window)

    def needs_healing(self, request: Request, prompt: Prompt) -> bool:
        """Says whether a message to continue ends in a space or punctuation, which may begin a longer token."""
        if not continues_final_message(request) or prompt.tokens[-1] in self.tokenizer.controls.values():
            return False
        piece = self.tokenizer.piece(prompt.tokens[-1])
        return piece.isascii() and not piece[-1:].isalnum()

    def _raw_prompt(self, raw: RawPrompt, window: int | None) -> Prompt:
        """Tokenises a prompt with no template. The caller may have applied one, so its control tokens count as such."""
        if not isinstance(raw.prompt, str):
            if raw.suffix or max(raw.prompt, default=0) >= self.tokenizer.size:
                message = f"prompt: token ids must be below {self.tokenizer.size}, and take no suffix."
                raise InvalidRequestError(message, "prompt")
            return Prompt(raw.prompt, 0, [])
        if not raw.suffix:
            return self._encode(self.template.mark(raw.prompt), window, raw.add_bos)
        tags = next((tags for tags in _FILL_IN_TOKENS if all(tag in self.tokenizer.controls for tag in tags)), None)
        if tags is None:
            raise InvalidRequestError("suffix: this model has no fill-in-the-middle tokens.", "suffix")
        prefix, suffix, middle = map(self.template.mark, tags)
        return self._encode(f"{prefix}{raw.prompt}{suffix}{raw.suffix}{middle}", window, raw.add_bos)

    def _encode(self, marked: str, window: int | None, add_bos: bool = True) -> Prompt:
        _check_size(len(marked), window)
        if add_bos and self.tokenizer.bos is not None and self.tokenizer.needs_bos:
            bos = self.template.mark_of(self.tokenizer.bos)
            marked = marked if marked.startswith(bos) else bos + marked
        return self._tokenization_cache.encode(marked, window)

    def remember_reply(self, prompt: Prompt, reply: Message, generated: list[int]) -> None:
        """Caches a reply's generated tokens, so that it hits the prefix cache when it returns as history."""
        with suppress(MiniCPMError, RecursionError):  # a reply that cannot be rendered cannot come back either
            marked = self._render([SAMPLE_QUESTION, *template_messages([reply])], [], add_generation_prompt=False)
            self._tokenization_cache.remember_reply(prompt, generated, marked)

    def _render(self, messages: list[JsonObject], tools: list[JsonObject], **variables: Any) -> str:
        messages, tools = self.call_format.adapt_prompt(messages, tools)
        return self.template.render(messages, tools=tools or None, **variables)

    def _find_think_tags(self) -> ThinkTags | None:
        controls, encode = self.tokenizer.controls, self.tokenizer.encode
        if "<think>" not in controls or "</think>" not in controls:
            return None
        return ThinkTags(controls["<think>"], controls["</think>"], encode("\n"), encode("\n\n"))

    def _detect_call_format(self) -> ToolCallFormat:
        shown = self.template.sample_tool_call
        if '<function name="probe"><param name="key">text</param></function>' in shown:
            return MarkupCallFormat()
        if "<tool_call>\n<function=probe>\n<parameter=key>\ntext\n</parameter>\n</function>\n</tool_call>" in shown:
            return VisionMarkupCallFormat()
        return JsonCallFormat(self.template.mark)


def _with_output_schema(messages: list[JsonObject], request: Request) -> list[JsonObject]:
    """Adds the schema to the system text. The grammar enforces its shape, but cannot say what its fields mean."""
    schema = request.output_format and request.output_format.schema
    if not schema or not schema.keys() - {"type"}:
        return messages
    shown = _SCHEMA_HEADING + json.dumps(schema, ensure_ascii=False)
    if len(shown) > _MAX_SCHEMA_CHARACTERS:
        described = (f"{place}: {node['description']}" for node, place in walk(schema, "#") if "description" in node)
        shown = "\n".join(["Give your answer as JSON.", *described])
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": shown}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{shown}"}, *messages[1:]]


def _check_size(characters: int, window: int | None) -> None:
    if characters <= MAX_PROMPT_CHARACTERS:
        return
    if window:
        raise ContextOverflowError(characters // _TYPICAL_CHARACTERS_PER_TOKEN, window)
    message = f"prompt is too long: {characters} characters > {MAX_PROMPT_CHARACTERS} maximum"
    raise InvalidRequestError(message, "messages")


def continues_final_message(request: Request) -> bool:
    """Says whether the reply continues a final assistant message. It cannot if a grammar constrains the answer."""
    *earlier, last = request.messages
    if last.role != "assistant" or not earlier or request.output_format or request.tool_choice not in ("auto", "none"):
        return False
    converted = template_messages([last])[-1]
    return bool(converted["content"]) and "tool_calls" not in converted


def wants_thinking(request: Request) -> bool | None:
    """Returns whether thinking is on, or None if the model decides."""
    return False if request.thinking_budget == 0 or continues_final_message(request) else request.thinking
