"""The servers under test. Each runs on a free loopback port, with a key of its own, and ends with its block."""

import asyncio
import os
import re
import secrets
import subprocess
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import aiohttp
from tokenizers.decoders import ByteLevel

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.server_options import ServerOptions
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.runtime.plan import Plan
from minicpm_runtime.runtime.supervision.supervisor import Supervisor

LLAMA_START_SECONDS = 300
LLAMA_FLAGS = (
    *("--n-gpu-layers", "99", "--flash-attn", "on", "--fit", "off", "--no-webui"),
    # Its fastest settings for this work: a KV cache for each slot, and no copies of old prompts in host memory.
    *("--no-kv-unified", "--cache-ram", "0"),
    "--skip-chat-parsing",
)


@dataclass(frozen=True)
class Server:
    url: str
    key: str
    adapter: str | None = None
    extra_fields: JsonObject = field(default_factory=dict)


@asynccontextmanager
async def own_daemon(plan: Plan) -> AsyncIterator[Server]:
    """Runs the same processes as `start`, but without its lock, so that it can run beside the user's daemon."""
    spec = plan.gateway_spec(ServerOptions(port=0).with_free_port(), secrets.token_urlsafe())
    async with Supervisor(spec, plan.options) as supervisor:
        adapter = next(iter(supervisor.workers.values())).status.adapter  # a vision worker has none until it is needed
        yield Server(spec.server.url, spec.key, adapter.describe() if adapter else None)


@asynccontextmanager
async def llama_server(
    session: aiohttp.ClientSession, program: str, model: Path, slots: int, slot_tokens: int
) -> AsyncIterator[Server]:
    options, key = ServerOptions(port=0).with_free_port(), secrets.token_urlsafe()
    flags = {"--model": model, "--port": options.port, "--parallel": slots, "--ctx-size": slots * slot_tokens}
    command = [program, "--host", options.host, *LLAMA_FLAGS, *(str(word) for flag in flags.items() for word in flag)]
    with tempfile.TemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=os.environ | {"LLAMA_API_KEY": key}
        )
        try:
            if not await becomes_healthy(session, options.url, process):
                log.seek(0)
                last_lines = b" | ".join(log.read().splitlines()[-4:]).decode(errors="replace")
                raise MiniCPMError(f"llama-server did not start: {last_lines}")
            yield Server(options.url, key, extra_fields={"logit_bias": ban_partial_characters(model)})
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


@cache
def ban_partial_characters(model: Path) -> list[tuple[int, bool]]:
    """Returns a logit bias that bans partial UTF-8 tokens. Random weights pick them, and llama-server then fails."""
    decoder, tokens = ByteLevel(), GgufFile.open(model).metadata["tokenizer.ggml.tokens"]
    return [(index, False) for index, token in enumerate(tokens) if "\ufffd" in decoder.decode([token])]


async def becomes_healthy(session: aiohttp.ClientSession, url: str, process: asyncio.subprocess.Process) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(LLAMA_START_SECONDS):
            while process.returncode is None:
                with suppress(aiohttp.ClientError):
                    async with session.get(f"{url}/health") as reply:
                        if reply.status == 200:
                            return True
                await asyncio.sleep(0.05)
    return False


def llama_adapter(program: str) -> str:
    listing = subprocess.run([program, "--list-devices"], capture_output=True, text=True, errors="replace").stdout
    return ", ".join(re.findall(r"^\s+(\w+\d: .+?) \(\d+ MiB", listing, re.MULTILINE)) or "the CPU"
