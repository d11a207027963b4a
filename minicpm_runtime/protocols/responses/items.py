"""The items that make up both a Responses request's input and a response's output."""

from typing import Any, Literal, get_args

from msgspec import Struct

from minicpm_runtime.core.conversation import JsonObject, Phase, Reasoning, ToolCall
from minicpm_runtime.protocols import signatures
from minicpm_runtime.protocols.ids import upstream_id
from minicpm_runtime.protocols.openai_common import WireLogprob
from minicpm_runtime.protocols.parsing import require, without_none

OUR_ID_MARK = "_minicpm_"
ITEM_FIELDS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "custom_tool_call": ("call_id", "name", "input"),
    "function_call_output": ("output",),
    "custom_tool_call_output": ("call_id", "output"),
    "additional_tools": ("tools",),
    "item_reference": ("id",),
}
TOOL_FIELDS = {"function": ("name",), "custom": ("name",), "namespace": ("name", "tools")}


class InputFormat(Struct):
    syntax: str | None = None
    definition: str | None = None


class WireTool(Struct):
    type: str = "unknown"
    name: str | None = None
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    eager_input_streaming: bool | None = None
    tools: "list[WireTool] | None" = None

    def __post_init__(self) -> None:
        require(self, TOOL_FIELDS.get(self.type, ()))


class Content(Struct):
    type: str = "unknown"
    text: str | None = None
    refusal: str | None = None
    logprobs: list[WireLogprob] | None = None
    image_url: str | None = None
    video_url: str | None = None
    audio_url: str | None = None
    detail: str | None = None
    file_id: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None

    def __post_init__(self) -> None:
        if self.type.endswith("text"):
            require(self, ("text",))
        elif self.type == "input_image" and not self.file_id:
            require(self, ("image_url",))
        elif self.type == "input_file" and not (self.file_id or self.file_url):
            require(self, ("file_data",))


class Item(Struct):
    """An item of any type. One struct holds them all, so that an unknown type still decodes."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Content] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | JsonObject | None = None  # objects belong to hosted tools
    input: str | None = None
    output: str | list[Content] | JsonObject | None = None
    summary: list[Content] | None = None
    encrypted_content: str | None = None
    tools: list[WireTool] | JsonObject | None = None  # an object in a configuration_update
    phase: str | None = None
    text: Any = None  # of a configuration_update

    def __post_init__(self) -> None:
        kind = self.type = self.type or ("item_reference" if self.id and not self.role else "message")
        require(self, ITEM_FIELDS.get(kind, ()))
        if kind == "function_call_output" and not self.name:  # with a name, it may answer no call
            require(self, ("call_id",))
        if kind == "function_call" and isinstance(self.arguments, dict):
            raise ValueError("`arguments` must be a string of JSON")
        if kind == "function_call_output" and isinstance(self.output, dict):
            raise ValueError("`output` must be a string or a list")

    def call(self) -> ToolCall:
        freeform = self.type == "custom_tool_call"
        arguments = self.input if freeform else self.arguments
        return ToolCall(self.call_id or "", self.name or "", str(arguments or ""), self.namespace, freeform)

    def known_phase(self) -> Phase | None:
        return next((phase for phase in get_args(Phase) if phase == self.phase), None)

    def reasoning(self) -> Reasoning:
        parts = self.content if isinstance(self.content, list) and self.content else self.summary or ()
        return Reasoning("\n\n".join([part.text or "" for part in parts]), self.signature())

    def signature(self) -> str | None:
        """Returns the encrypted reasoning together with the item's id, which OpenAI checks it against."""
        encrypted = self.encrypted_content
        if encrypted and not encrypted.startswith(signatures.OUR_MARK):
            encrypted = f"{upstream_id(self.id or '')}:{encrypted}"
        return signatures.from_wire(encrypted, signatures.OPENAI)


def call_item(call: ToolCall) -> JsonObject:
    kind, field = ("custom_tool_call", "input") if call.freeform else ("function_call", "arguments")
    return without_none(type=kind, call_id=call.id, name=call.name, namespace=call.namespace, **{field: call.arguments})


def summary(text: str) -> list[JsonObject]:
    return [{"type": "summary_text", "text": text}] if text else []
