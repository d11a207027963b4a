"""The command `chat`."""

import sys

from click import FloatRange, argument, command, option

from minicpm_runtime.core.errors import InvalidRequestError
from minicpm_runtime.runtime.commands.flags import NAME, POSITIVE


@command
@argument("prompt", required=False)
@option(
    "--model",
    type=NAME,
    help="A route of the daemon, in place of its default; or a model's name, repo id, URL or path.",
)
@option("--system", help="The system prompt.")
@option("--think/--no-think", default=None, help="Think before answering. Left out, the model decides.")
@option("--temperature", type=FloatRange(min=0), help="0 is greedy. Left out, the model's own.")
@option("--max-tokens", type=POSITIVE, help="The most tokens in one reply.")
def chat(
    prompt: str | None,
    model: str | None,
    system: str | None,
    think: bool | None,
    temperature: float | None,
    max_tokens: int | None,
) -> None:
    """Chat in the terminal: through the daemon if one is running, or else with a model loaded here.

    With a PROMPT, it answers and exits. Piped input is added to the prompt.
    """
    from minicpm_runtime.library.options import TurnOptions
    from minicpm_runtime.runtime.terminal.chat import Chat, answer_once, open_model

    options = TurnOptions(enable_thinking=think, max_new_tokens=max_tokens)
    if temperature is None:
        options["do_sample"] = True
    else:
        options["temperature"] = temperature
    history = [{"role": "system", "content": system}] if system else []
    if prompt is None and sys.stdin.isatty():
        opened, description, route = open_model(model)
        Chat(opened.create_session(), history, options, opened.context_length, route).run(description)
    else:
        try:
            piped = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError:
            raise InvalidRequestError("the piped input is not UTF-8 text; convert it first") from None
        answer_once(model, history, "\n\n".join(filter(str.strip, (piped, prompt or ""))), options)
