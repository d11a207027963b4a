"""A private local model for agents. Exports are imported on first use, so that the daemon's processes load none."""

from importlib import import_module
from typing import TYPE_CHECKING

_EXPORTS = {
    "core.errors": [
        "ContextOverflowError",
        "DeviceError",
        "DeviceLostError",
        "InvalidOutputError",
        "InvalidRequestError",
        "MiniCPMError",
        "ModelFileError",
        "OverloadedError",
        "UnavailableError",
    ],
    "library.agent": ["Agent"],
    "library.daemon": ["DaemonModel"],
    "library.embeddings": ["embed"],
    "library.errors": ["BusyError", "LoadCancelledError"],
    "library.events": ["Routing", "RunEvent", "RunResult", "TurnEvent", "TurnResult"],
    "library.loading": ["Availability", "LoadProgress"],
    "library.agent_loop": ["Run", "run_agent"],
    "library.media": ["image", "video"],
    "library.model": ["MiniCPM5ForCausalLM"],
    "library.session": ["Session", "Turn"],
    "library.tools": ["Tool", "ToolContext", "ToolOutput"],
}

if TYPE_CHECKING:
    from minicpm_runtime.core.errors import ContextOverflowError as ContextOverflowError
    from minicpm_runtime.core.errors import DeviceError as DeviceError
    from minicpm_runtime.core.errors import DeviceLostError as DeviceLostError
    from minicpm_runtime.core.errors import InvalidOutputError as InvalidOutputError
    from minicpm_runtime.core.errors import InvalidRequestError as InvalidRequestError
    from minicpm_runtime.core.errors import MiniCPMError as MiniCPMError
    from minicpm_runtime.core.errors import ModelFileError as ModelFileError
    from minicpm_runtime.core.errors import OverloadedError as OverloadedError
    from minicpm_runtime.core.errors import UnavailableError as UnavailableError
    from minicpm_runtime.library.agent import Agent as Agent
    from minicpm_runtime.library.agent_loop import Run as Run
    from minicpm_runtime.library.agent_loop import run_agent as run_agent
    from minicpm_runtime.library.daemon import DaemonModel as DaemonModel
    from minicpm_runtime.library.embeddings import embed as embed
    from minicpm_runtime.library.errors import BusyError as BusyError
    from minicpm_runtime.library.errors import LoadCancelledError as LoadCancelledError
    from minicpm_runtime.library.events import Routing as Routing
    from minicpm_runtime.library.events import RunEvent as RunEvent
    from minicpm_runtime.library.events import RunResult as RunResult
    from minicpm_runtime.library.events import TurnEvent as TurnEvent
    from minicpm_runtime.library.events import TurnResult as TurnResult
    from minicpm_runtime.library.loading import Availability as Availability
    from minicpm_runtime.library.loading import LoadProgress as LoadProgress
    from minicpm_runtime.library.media import image as image
    from minicpm_runtime.library.media import video as video
    from minicpm_runtime.library.model import MiniCPM5ForCausalLM as MiniCPM5ForCausalLM
    from minicpm_runtime.library.session import Session as Session
    from minicpm_runtime.library.session import Turn as Turn
    from minicpm_runtime.library.tools import Tool as Tool
    from minicpm_runtime.library.tools import ToolContext as ToolContext
    from minicpm_runtime.library.tools import ToolOutput as ToolOutput
else:
    __all__ = [name for names in _EXPORTS.values() for name in names]

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
