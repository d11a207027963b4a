"""The checks of `doctor`. A failed check shows its error's own message, which says what to do."""

import asyncio
import tomllib
from collections.abc import Callable, Iterator
from functools import partial
from importlib import resources
from typing import Literal, NamedTuple

import msgspec

from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.errors import TIMED_OUT, MiniCPMError
from minicpm_runtime.core.home import api_key, home
from minicpm_runtime.core.instance import running_daemon
from minicpm_runtime.core.server_options import ServerOptions
from minicpm_runtime.core.specs import KnownAnswer, Placement, ProbeSpec
from minicpm_runtime.gateway.settings import ClientSettings
from minicpm_runtime.gateway.upstream.client import UpstreamClient
from minicpm_runtime.runtime.plan import Overrides, make_plan, probe
from minicpm_runtime.store.store import Store

UPSTREAM_SECONDS = 10

Grade = Literal["ok", "note", "FAIL"]
GradeAndDetail = tuple[Grade, str]


class CheckResult(NamedTuple):
    subject: str
    grade: Grade
    detail: str


def run_checks(overrides: Overrides, server: ServerOptions) -> Iterator[CheckResult]:
    yield (state := run_check("state", check_state))
    if state.grade == "FAIL":
        return
    yield run_check("port", partial(check_port, server))
    options, wanted, clients = (
        EngineOptions(overrides.adapter if isinstance(overrides.adapter, str) else None),
        None,
        {},
    )
    placements: dict[str, Placement] = {}
    try:
        plan = make_plan(overrides)
        placements = {worker.model: worker for worker in reversed(plan.workers.values())}
        options, wanted, clients = plan.options, plan.config.local_models, plan.config.clients
        wanted += filter(None, [plan.config.detector_model])
        routes = (f"{route.id} ({route.policy}{', the default' if route.default else ''})" for route in plan.routes)
        yield CheckResult("config", "ok", f"routes {', '.join(routes)}")
    except MiniCPMError as error:
        yield CheckResult("config", "FAIL", str(error))
    adapter = None
    if wanted != []:  # a pure gateway needs no GPU
        yield (adapter := run_check("adapter", partial(check_adapter, options)))
    store = Store()
    for name in store.names():
        if store.is_stored(name):
            adapter_works = adapter is not None and adapter.grade != "FAIL"
            placed = placements[name].applied_to(options) if name in placements else options
            yield run_check(f"model {name}", partial(check_model, name, placed if adapter_works else None))
        elif name in (wanted or ()):
            yield CheckResult(f"model {name}", "note", f"downloaded when needed, or by `minicpm-runtime pull {name}`")
    for name, client in clients.items():
        yield run_check(f"upstream {name}", partial(check_upstream, client))


def run_check(subject: str, check: Callable[[], GradeAndDetail]) -> CheckResult:
    try:
        return CheckResult(subject, *check())
    except (MiniCPMError, OSError) as error:
        return CheckResult(subject, "FAIL", str(error))


def check_state() -> GradeAndDetail:
    api_key()
    return "ok", f"kept in {home()}"


def check_port(server: ServerOptions) -> GradeAndDetail:
    record = running_daemon()
    if record is None:
        return "ok", f"{server.with_free_port().port} is free"
    looping = any(process and process.state == "crash_loop" for process in (record.gateway, *record.workers))
    return "FAIL" if looping else "ok", f"the daemon is {record.describe()}"


def check_adapter(options: EngineOptions) -> GradeAndDetail:
    adapter, _ = probe(ProbeSpec(options))
    if adapter.backend == "llama.cpp":
        return "note", "llama.cpp runs the models on the CPU. If this machine has a GPU, install its driver."
    detail = f"{adapter.describe()} passed the kernel self-test"
    if adapter.software:
        return "note", f"{detail}, but it is software, and slow. Install your GPU's driver, or else llama-server."
    return "ok", detail


def check_model(name: str, options: EngineOptions | None) -> GradeAndDetail:
    store = Store()
    store.verify(name)
    if options is None or store.role(name) != "text":
        return "ok", "verified"
    answers = [answer for answer in known_answers() if name in answer.models]
    _, window = probe(ProbeSpec(options, Placement(name), answers))
    return "ok", f"verified; fits with a window of {window:,} tokens" + ("; gave its known answers" if answers else "")


def known_answers() -> list[KnownAnswer]:
    text = resources.files("minicpm_runtime.runtime").joinpath("known_answers.toml").read_text("utf-8")
    return msgspec.convert(tomllib.loads(text)["answers"], list[KnownAnswer])


def check_upstream(settings: ClientSettings) -> GradeAndDetail:
    status, _ = asyncio.run(ask_for_models(UpstreamClient(settings)))
    if status in (401, 403) and not settings.forward_auth:
        fix = f"check the key in {settings.api_key_env}" if settings.api_key_env else "give the client an api_key_env"
        return "FAIL", f"answered {status}; {fix}"
    if status == 200 or status in (401, 403):
        return "ok", "answers"
    return "note", f"answered {status} when asked for its models; if requests fail too, check base_url"


async def ask_for_models(client: UpstreamClient, path: str = "/v1/models") -> tuple[int, bytes]:
    try:
        return await client.ask_for_models(UPSTREAM_SECONDS, path)
    except MiniCPMError as error:
        cause = "No answer came" if error.code == TIMED_OUT else error
        raise MiniCPMError(f"{cause}. Check base_url, and that the server is up.") from None
    finally:
        await client.close()
