"""How one model file talks: its prompt for a request, its stop tokens, its thinking tags and its tool calls."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from minicpm_runtime.core.conversation import JsonObject, Message, Request, ToolCall
from minicpm_runtime.core.errors import ContextOverflowError, InvalidRequestError, MiniCPMError
from minicpm_runtime.core.profile import Profile
from minicpm_runtime.formats.chat_template import SAMPLE_QUESTION, ChatTemplate
from minicpm_runtime.formats.tokenizer import Tokenizer
from minicpm_runtime.worker.chat.call_format import CallFormat
from minicpm_runtime.worker.chat.constraint import Grammars
from minicpm_runtime.worker.chat.json_calls import JsonCalls
from minicpm_runtime.worker.chat.markup_calls import MarkupCalls, VisionMarkupCalls
from minicpm_runtime.worker.chat.messages import template_messages
from minicpm_runtime.worker.chat.toolbox import Toolbox
from minicpm_runtime.worker.chat.turn_cache import Prompt, TurnCache

MAX_PROMPT_CHARACTERS = 4 << 20  # 32 for each token of the longest window
_TYPICAL_CHARACTERS_PER_TOKEN = 4

# A model that opens another turn has finished its own.
_TURN_TOKENS = ("<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>")


@dataclass(frozen=True, slots=True)
class ThinkTags:
    open: int
    close: int
    before_close: list[int]
    after_close: list[int]


class ChatFormat:
    """Raises ModelFileError for a tokenizer or template that is unsupported, broken or hostile."""

    def __init__(self, metadata: Mapping[str, Any], profile: Profile | None = None) -> None:
        self.profile = profile or Profile()
        self.tokenizer = Tokenizer(metadata)
        self.template = ChatTemplate(metadata.get("tokenizer.chat_template"), self.tokenizer)
        controls = self.tokenizer.controls
        end_of_turn = self.template.end_of_turn
        usual = {controls[text] for text in _TURN_TOKENS if text in controls}
        self.stop_ids = frozenset({end_of_turn, *usual, *self.tokenizer.declared_stops, *self.profile.stop_ids})
        self.think = self._find_think_tags()
        self.calls = self._detect_call_format()
        self.opener_ids = [controls[tag] for tag in self.calls.openers if tag in controls]  # none if spelled as text
        tags = [controls[tag] for tag in self.calls.tags if tag in controls]
        self.string_closers = [*tags, *(token for text in '"]>' for token in self.tokenizer.encode(text))]
        self.grammars = Grammars(self.tokenizer, self.stop_ids, self.calls.tags)
        self._turns = TurnCache(self.template, end_of_turn)

    def prompt(self, request: Request, window: int | None = None) -> Prompt:
        """Renders and tokenises a request. With `window`, one that is far too long is refused before all that work."""
        fewest_tokens = len(request.messages) + sum(not tool.deferred for tool in request.tools)
        if window and fewest_tokens > window:
            raise ContextOverflowError(fewest_tokens, window)
        toolbox = Toolbox(request)
        parts = (part for message in request.messages for part in message.parts)
        arguments = sum(len(part.arguments) for part in parts if isinstance(part, ToolCall))
        _check_size(arguments, window)  # before they are parsed
        messages = template_messages(request.messages)
        _check_size(arguments + sum(len(message["content"]) for message in messages), window)
        begun = messages.pop()["content"] if continues_reply(request) else ""
        # A tag that is spelled as text cannot be banned, so there tool_choice none hides the tools.
        tools = toolbox.definitions() if toolbox.callable or self.opener_ids else []
        thinking = wants_thinking(request)
        switch = {} if thinking is None else {"enable_thinking": thinking}
        marked = self._render(messages, tools, add_generation_prompt=True, **switch) + begun
        _check_size(len(marked), window)
        if self.tokenizer.bos is not None and self.tokenizer.needs_bos:
            bos = self.template.mark_of(self.tokenizer.bos)
            marked = marked if marked.startswith(bos) else bos + marked
        return self._turns.encode(marked, window)

    def remember(self, prompt: Prompt, reply: Message, written: list[int]) -> None:
        """When the reply comes back as history, it will be the tokens that the model wrote."""
        with suppress(MiniCPMError, RecursionError):  # a reply that cannot be rendered cannot come back either
            marked = self._render([SAMPLE_QUESTION, *template_messages([reply])], [], add_generation_prompt=False)
            self._turns.remember_reply(prompt, written, marked)

    def _render(self, messages: list[JsonObject], tools: list[JsonObject], **variables: Any) -> str:
        messages, tools = self.calls.present(messages, tools)
        return self.template.render(messages, tools=tools or None, **variables)

    def _find_think_tags(self) -> ThinkTags | None:
        controls, encode = self.tokenizer.controls, self.tokenizer.encode
        if "<think>" not in controls or "</think>" not in controls:
            return None
        return ThinkTags(controls["<think>"], controls["</think>"], encode("\n"), encode("\n\n"))

    def _detect_call_format(self) -> CallFormat:
        shown = self.template.sample_tool_call
        if '<function name="probe"><param name="key">text</param></function>' in shown:
            return MarkupCalls()
        if "<tool_call>\n<function=probe>\n<parameter=key>\ntext\n</parameter>\n</function>\n</tool_call>" in shown:
            return VisionMarkupCalls()
        return JsonCalls(self.template.mark)


def _check_size(characters: int, window: int | None) -> None:
    if characters <= MAX_PROMPT_CHARACTERS:
        return
    if window:
        raise ContextOverflowError(characters // _TYPICAL_CHARACTERS_PER_TOKEN, window)
    message = f"prompt is too long: {characters} characters > {MAX_PROMPT_CHARACTERS} maximum"
    raise InvalidRequestError(message, "messages")


def continues_reply(request: Request) -> bool:
    """A last message of assistant text is the start of the reply, unless a grammar must have all of it."""
    *earlier, last = request.messages
    if last.role != "assistant" or not earlier or request.output_format or request.tool_choice not in ("auto", "none"):
        return False
    converted = template_messages([last])[-1]
    return bool(converted["content"]) and "tool_calls" not in converted


def wants_thinking(request: Request) -> bool | None:
    return False if request.thinking_budget == 0 or continues_reply(request) else request.thinking
