"""One log format for every process: readable on a terminal, JSON lines otherwise."""

import logging
import os
import sys

from minicpm_runtime.core.errors import ConfigError

# structlog loads these where it can, for features that we do not use: 9 MB and 70 ms in each process that logs.
_hidden = dict.fromkeys({"rich", "greenlet"} - sys.modules.keys())
sys.modules.update(_hidden)  # type: ignore[arg-type]
import structlog  # noqa: E402

for _name in _hidden:
    del sys.modules[_name]

LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}

log = structlog.get_logger()


def configure_logs(process: str) -> None:
    level = os.environ.get("MINICPM_RUNTIME_LOG") or "info"
    if level.lower() not in LEVELS:
        raise ConfigError(f"MINICPM_RUNTIME_LOG is {level!r}; use one of {', '.join(LEVELS)}")
    terminal = sys.stderr.isatty()
    # Tracebacks are plain text: the richer kinds print local variables, and so keys and prompts.
    renderer: structlog.typing.Processor = (
        structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
        if terminal
        else structlog.processors.JSONRenderer()
    )
    stamps: list[structlog.typing.Processor] = [
        lambda _logger, _method, entry: {"process": process, **entry},
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", utc=not terminal),
        structlog.processors.format_exc_info,
    ]
    structlog.configure(
        processors=[*stamps, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        wrapper_class=structlog.make_filtering_bound_logger(LEVELS[level.lower()]),
        logger_factory=lambda *_: logging.getLogger("minicpm_runtime"),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler()  # which carries on when the disk is full or the reader has gone
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=stamps))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)  # for libraries
    logging.getLogger("minicpm_runtime").setLevel(LEVELS[level.lower()])
