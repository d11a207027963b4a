"""`chat`. Heavy imports wait inside the function, so that `--help` is quick."""

import sys
from typing import Annotated

from typer import Argument, Option

from minicpm_runtime.errors import InvalidRequestError


def chat(
    prompt: Annotated[str | None, Argument(help="Answer this and exit. Piped input is added to it.")] = None,
    model: Annotated[str | None, Option(help="A route of the daemon, or a model's name, repo id, URL or path.")] = None,
    system: Annotated[str | None, Option(help="The system prompt.")] = None,
    think: Annotated[bool | None, Option(help="Think before answering. Left out, the model decides.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy. Left out, the model's own.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The most tokens in one reply.")] = None,
) -> None:
    """Chat in the terminal: through the daemon if one is running, or else with a model loaded here."""
    from minicpm_runtime.library.options import TurnOptions
    from minicpm_runtime.library.terminal import Chat, answer_once, open_model

    options = TurnOptions(enable_thinking=think, max_new_tokens=max_tokens)
    if temperature is None:
        options["do_sample"] = True
    else:
        options["temperature"] = temperature
    history = [{"role": "system", "content": system}] if system else []
    if prompt is None and sys.stdin.isatty():
        opened, description = open_model(model)
        Chat(opened.create_session(), history, options, opened.context_length).run(description)
    else:
        try:
            piped = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError:
            raise InvalidRequestError("the piped input is not UTF-8 text; convert it first") from None
        answer_once(model, history, "\n\n".join(filter(str.strip, (piped, prompt or ""))), options)
