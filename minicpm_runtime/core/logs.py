"""One log format for every process: readable on a terminal, JSON lines otherwise."""

import logging
import os
import sys

import structlog

from minicpm_runtime.core.errors import ConfigError

LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}

log = structlog.get_logger()


def configure_logs(process: str) -> None:
    """Sends this process's log to stderr, with `process` named in every entry."""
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
    common_processors: list[structlog.typing.Processor] = [
        lambda _logger, _method, entry: {"process": process, **entry},
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", utc=not terminal),
        structlog.processors.format_exc_info,
    ]
    structlog.configure(
        processors=[*common_processors, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        wrapper_class=structlog.make_filtering_bound_logger(LEVELS[level.lower()]),
        logger_factory=lambda *_: logging.getLogger("minicpm_runtime"),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler()  # ignores write errors, such as a full disk or a closed pipe
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=common_processors))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)  # for libraries
    logging.getLogger("minicpm_runtime").setLevel(LEVELS[level.lower()])
