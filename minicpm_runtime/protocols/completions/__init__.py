"""OpenAI's Completions protocol, toward callers only. An upstream is asked in its own protocol to continue the text."""

from dataclasses import replace

from minicpm_runtime.protocols.chat import CHAT
from minicpm_runtime.protocols.completions.decode import decode_request
from minicpm_runtime.protocols.completions.writer import CompletionsWriter

COMPLETIONS = replace(
    CHAT,
    public_name="openai-completions",
    path="/v1/completions",
    decode_request=decode_request,
    writer=CompletionsWriter,
)
