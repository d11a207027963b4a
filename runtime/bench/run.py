"""Measures the scenarios on each server in turn, so that they never share the GPU, and formats the results."""

import sys
from itertools import groupby
from pathlib import Path

import aiohttp
from msgspec import Struct

from minicpm_runtime.core.conversation import JsonObject
from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.runtime.bench.client import SAMPLING, Client, PromptGenerator
from minicpm_runtime.runtime.bench.scenarios import Scenario, ScenarioResult
from minicpm_runtime.runtime.bench.servers import Server, llama_adapter, llama_server, own_daemon
from minicpm_runtime.runtime.plan import Plan

OURS, PEER = "minicpm-runtime", "llama-server"
READ_TIMEOUT_SECONDS = 900
SLOT_SPARE_TOKENS = 256  # room in each of llama-server's slots beyond the prompt and the reply


class ServerResults(Struct):
    adapter: str | None = None
    results: dict[str, ScenarioResult] = {}


class BenchReport(Struct):
    model: str
    tokens: int
    runs: int
    sampling: JsonObject
    units: dict[str, str]
    servers: dict[str, ServerResults] = {}


class Bench:
    def __init__(self, model: str, scenarios: list[Scenario], tokens: int, runs: int) -> None:
        self.report = BenchReport(
            model, tokens, runs, SAMPLING, {scenario.name: scenario.unit for scenario in scenarios}
        )
        self._scenarios = scenarios

    @property
    def succeeded(self) -> bool:
        return not any(result.error for column in self.report.servers.values() for result in column.results.values())

    async def run_own(self, plan: Plan) -> None:
        async with new_session() as session, own_daemon(plan) as server:
            await self._measure(OURS, session, server, self._scenarios)

    async def run_at(self, server: Server) -> None:
        async with new_session() as session:
            await self._measure(server.url, session, server, self._scenarios)

    async def run_llama(self, program: str, model: Path) -> None:
        """Measures llama-server, restarted with just the slots that each scenario needs, since spare ones slow it."""
        column = self.report.servers[PEER] = ServerResults(llama_adapter(program))
        async with new_session() as session:
            for slots, grouped in groupby(self._scenarios, lambda scenario: scenario.conversations):
                group = list(grouped)
                slot_tokens = max(s.longest_prompt for s in group) + self.report.tokens + SLOT_SPARE_TOKENS
                try:
                    async with llama_server(session, program, model, slots, slot_tokens) as server:
                        await self._measure(PEER, session, server, group)
                except MiniCPMError as error:
                    column.results |= {scenario.name: ScenarioResult(error=str(error)) for scenario in group}

    async def _measure(
        self, name: str, session: aiohttp.ClientSession, server: Server, scenarios: list[Scenario]
    ) -> None:
        column = self.report.servers.setdefault(name, ServerResults(server.adapter))
        client = Client(session, server, self.report.model)
        prompts = await PromptGenerator.measure(client)
        for scenario in scenarios:
            result = await scenario.measure(client, prompts, self.report.tokens, self.report.runs)
            column.results[scenario.name] = result
            print(
                f"{name}: {scenario.title}: {result.error or format_result(scenario, result)}",
                file=sys.stderr,
                flush=True,
            )

    def table(self) -> str:
        report, errors = self.report, []
        rows = [["", *report.servers, *(["speed-up"] if PEER in report.servers else [])]]
        for scenario in self._scenarios:
            results = {name: column.results[scenario.name] for name, column in report.servers.items()}
            rows.append([scenario.title, *(format_result(scenario, result) for result in results.values())])
            errors += [f"{name}, {scenario.name}: {result.error}" for name, result in results.items() if result.error]
            if PEER in results:
                rows[-1].append(speed_up(scenario, *results.values()))
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        return "\n".join(
            [
                f"{report.model}: replies of {report.tokens} tokens, median of {report.runs} runs",
                *(f"{name} on {column.adapter}" for name, column in report.servers.items() if column.adapter),
                "",
                *("   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows),
                *errors,
            ]
        )


def format_result(scenario: Scenario, result: ScenarioResult) -> str:
    return "failed" if result.median is None else f"{result.median:,.1f} {scenario.unit}"


def speed_up(scenario: Scenario, ours: ScenarioResult, peer: ScenarioResult) -> str:
    if not (ours.median and peer.median):
        return ""
    return f"{peer.median / ours.median if scenario.unit == 'ms' else ours.median / peer.median:.2f}x"


def new_session() -> aiohttp.ClientSession:
    # llama-server closes a connection after a stream without saying so, so none is used twice.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(sock_read=READ_TIMEOUT_SECONDS))
