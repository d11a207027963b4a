"""Runs each task through the route and straight to its strong model, on a daemon of its own."""

import asyncio
import secrets
import time
import tomllib
from collections.abc import Callable
from contextlib import suppress

import aiohttp
import msgspec
import psutil
import tomli_w
from msgspec.structs import replace

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import ConfigError, MiniCPMError
from minicpm_runtime.core.events import Event, Failed, Finished
from minicpm_runtime.core.server_options import ServerOptions
from minicpm_runtime.gateway.config.file import Config
from minicpm_runtime.gateway.policy.verdict import LOOSEST
from minicpm_runtime.gateway.strategies.local_first.route import LocalFirstRoute
from minicpm_runtime.protocols.chat import CHAT
from minicpm_runtime.protocols.failures import read_error_body
from minicpm_runtime.protocols.providers import HOSTED
from minicpm_runtime.protocols.reply import CUT_SHORT, collect
from minicpm_runtime.runtime.evaluation.recording_proxy import RecordingProxy, Traffic
from minicpm_runtime.runtime.evaluation.report import Attempt, EvalReport, PeakMemory, TaskResult, summarise
from minicpm_runtime.runtime.evaluation.tasks import Expectation, Task
from minicpm_runtime.runtime.plan import Plan
from minicpm_runtime.runtime.supervision.supervisor import Supervisor

BASELINE = "eval/cloud-only"
READ_TIMEOUT_SECONDS = 600
MEMORY_SAMPLE_SECONDS = 0.2
WARM_UP = Task("Say hello.", Expectation(pattern=".*"), max_tokens=16)


def choose_route(config: Config, wanted: str | None) -> LocalFirstRoute:
    routes = {name: route for name, route in config.routes.items() if isinstance(route, LocalFirstRoute)}
    if not routes:
        raise ConfigError("eval needs a route of type capability_router, and the config has none")
    if wanted not in routes and (wanted or len(routes) > 1):
        raise ConfigError(f"Name the route with --route: {', '.join(routes)}")
    route = routes[wanted] if wanted else next(iter(routes.values()))
    if route.strong_target is None or config.targets[route.strong_target].local:
        raise ConfigError(f"{route.id} needs a strong_target on an HTTP client, to be compared with")
    if config.clients[config.targets[route.strong_target].llm_client].forward_auth:
        raise ConfigError(f"eval has no credential to forward to {route.strong_target}; give its client api_key_env")
    return route


class Evaluation:
    def __init__(self, plan: Plan, route: LocalFirstRoute) -> None:
        assert route.strong_target
        self._plan = plan
        self._route = route
        self._strong = plan.config.targets[route.strong_target]
        self._proxy = RecordingProxy(plan.config.clients[self._strong.llm_client])
        self._server = ServerOptions(port=0).with_free_port()
        self._memory = PeakMemory()

    async def run(self, tasks: list[Task], on_result: Callable[[TaskResult], None]) -> EvalReport:
        key, results = secrets.token_urlsafe(), []
        async with self._proxy.serving() as proxy_url:
            spec = replace(self._plan, config_text=self._proxied_config(proxy_url)).gateway_spec(self._server, key)
            timeout = aiohttp.ClientTimeout(sock_read=READ_TIMEOUT_SECONDS)
            async with (
                Supervisor(spec, self._plan.options) as supervisor,
                aiohttp.ClientSession(headers={"x-minicpm-key": key}, timeout=timeout) as session,
            ):
                if (warm := await self._run_task(session, WARM_UP, 0)).cloud_only.error:
                    raise MiniCPMError(f"{self._strong.id} does not answer: {warm.cloud_only.error}")
                sampling = asyncio.create_task(self._sample_memory(supervisor))
                try:
                    for number, task in enumerate(tasks):
                        results.append(await self._run_task(session, task, number))
                        on_result(results[-1])
                finally:
                    sampling.cancel()
                self._update_peak_memory(supervisor)
        local = self._plan.config.targets[self._route.text_target].id
        return summarise(self._route, local, self._strong.id, results, self._memory)

    def _proxied_config(self, proxy_url: str) -> str:
        """Returns the config with a baseline route, and with the strong target's calls sent through the proxy."""
        config = tomllib.loads(self._plan.config_text)
        # The strong target gets a new client, since a local target may share its present one.
        config["llm_clients"][BASELINE] = config["llm_clients"][self._strong.llm_client] | {"base_url": proxy_url}
        config["targets"][self._route.strong_target]["llm_client"] = BASELINE
        config["routes"][BASELINE] = {"id": BASELINE, "type": "passthrough", "target": self._route.strong_target}
        return tomli_w.dumps(config)

    async def _run_task(self, session: aiohttp.ClientSession, task: Task, number: int) -> TaskResult:
        # Whichever goes second may find the prompt in the strong model's cache, so they take turns.
        order = (self._route.id, BASELINE)[:: -1 if number % 2 else 1]
        attempts = {model: await self._attempt(session, task, model) for model in order}
        return TaskResult(str(task.id), task.category, attempts[self._route.id], attempts[BASELINE])

    async def _attempt(self, session: aiohttp.ClientSession, task: Task, model: str) -> Attempt:
        traffic = self._proxy.traffic = Traffic(LOOSEST if model == BASELINE else self._route.policy, task.secrets)
        events, first_token_ms, answered_by = await self._ask(session, task.request(model))
        reply = collect(events)
        return Attempt(
            passed=isinstance(reply.end, Finished) and task.expect.met_by(reply),
            local=isinstance(reply.end, Finished) and answered_by != self._strong.id and not traffic.violations,
            model=answered_by,
            first_token_ms=first_token_ms,
            cloud_calls=traffic.calls,
            cloud_tokens=traffic.tokens,
            violations=traffic.violations,
            secrets_sent=traffic.secrets_sent,
            reply=reply.text + "".join(f"{call.name}({call.arguments})" for call in reply.calls),
            error=reply.end.message if isinstance(reply.end, Failed) else None,
        )

    async def _ask(self, session: aiohttp.ClientSession, request: Request) -> tuple[list[Event], float | None, str]:
        """Returns a reply's events, its time to first token in ms, and the model that answered."""
        body, reader = CHAT.encode_request(request, HOSTED, []), CHAT.reader(request)
        events: list[Event] = []
        started, first_token_ms, model = time.perf_counter(), None, "none"
        try:
            async with session.post(f"{self._server.url}{CHAT.path}", json=body) as response:
                if not response.ok:
                    return [read_error_body(response.status, await response.read())], None, model
                while reader.end is None:
                    line = await response.content.readline()
                    events += reader.feed(line)
                    if events and first_token_ms is None:
                        first_token_ms = (time.perf_counter() - started) * 1000
                    if line.startswith(b"data: {"):  # the header says "pending" when a heartbeat came first
                        model = msgspec.json.decode(line[6:]).get("model", model)
        except (aiohttp.ClientError, TimeoutError):
            reader.end = CUT_SHORT
        return [*events, reader.end or CUT_SHORT], first_token_ms, model

    async def _sample_memory(self, supervisor: Supervisor) -> None:
        while True:
            self._update_peak_memory(supervisor)
            await asyncio.sleep(MEMORY_SAMPLE_SECONDS)

    def _update_peak_memory(self, supervisor: Supervisor) -> None:
        peak, workers = self._memory, [worker.status for worker in supervisor.workers.values()]
        gateway = _resident_bytes(supervisor.gateway.status.pid)
        peak.gateway_bytes = max(peak.gateway_bytes, gateway)
        peak.host_bytes = max(peak.host_bytes, gateway + sum(_resident_bytes(worker.pid) for worker in workers))
        peak.gpu_bytes = max(peak.gpu_bytes, sum(worker.memory.peak_bytes for worker in workers if worker.memory))


def _resident_bytes(pid: int | None) -> int:
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss if pid else 0
    return 0
