"""Runs graded tasks on a route's local model alone, and records what the router would know about each reply."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager

from msgspec import Struct
from msgspec.structs import replace

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.events import AnswerScores, Event, Failed, Finished
from minicpm_runtime.core.server_options import ServerOptions
from minicpm_runtime.core.wire import WorkerUpdate
from minicpm_runtime.gateway.config.file import Config
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.routing.decider import Decider
from minicpm_runtime.gateway.strategies.deferral_rule import HOLD_TOKENS, Signals
from minicpm_runtime.gateway.strategies.effects import BufferedReply, ControlCall
from minicpm_runtime.gateway.strategies.history import with_system_prompt
from minicpm_runtime.gateway.strategies.local_first.classifier import Classifier, Rating
from minicpm_runtime.gateway.strategies.local_first.hold import Hold
from minicpm_runtime.gateway.strategies.local_first.output_validator import OutputValidator
from minicpm_runtime.gateway.strategies.local_first.route import LocalFirstRoute
from minicpm_runtime.gateway.target import Target, TargetState
from minicpm_runtime.gateway.workers import SupervisedWorkers
from minicpm_runtime.protocols.reply import collect
from minicpm_runtime.runtime.evaluation.tasks import Task
from minicpm_runtime.runtime.plan import Plan
from minicpm_runtime.runtime.supervision.supervisor import Supervisor

CONCURRENT_TASKS = 8


class Trial(Struct, frozen=True):
    """The local model's attempt at one task."""

    id: str
    category: str
    correct: bool
    signals: Signals | None  # None if the cloud would take over whatever the rule, as for an invalid reply


@asynccontextmanager
async def running_model(plan: Plan) -> AsyncIterator[tuple[Target, str]]:
    """Starts the plan's text model, and yields it with the digest of its file."""
    assert plan.text_model
    workers = SupervisedWorkers({name: each.initial_status for name, each in plan.workers.items()}, lambda _: None)

    def publish(supervisor: Supervisor) -> None:
        for name, process in supervisor.workers.items():
            workers.update(WorkerUpdate(name, process.status, process.address))

    spec = plan.gateway_spec(ServerOptions(port=0).with_free_port(), secrets.token_urlsafe())
    async with Supervisor(spec, plan.options, on_change=publish) as supervisor:
        digest = next(iter(supervisor.workers.values())).status.digest
        assert digest
        yield workers.targets[plan.text_model], digest


class TrialRunner:
    """Rates and answers tasks as the route would, but lets every reply finish so that it can be graded."""

    def __init__(self, config: Config, route: LocalFirstRoute, model: Target) -> None:
        self._route = route
        self._model = model
        self._system_prompt = config.targets[route.text_target].system_prompt
        self._decider = Decider(config)
        self._classifier = Classifier(route)

    async def run(self, tasks: list[Task], on_trial: Callable[[], None]) -> list[Trial]:
        slots = asyncio.Semaphore(CONCURRENT_TASKS)

        async def run_one(task: Task) -> Trial:
            async with slots:
                trial = await self._trial(task)
            on_trial()
            return trial

        running = [asyncio.create_task(run_one(task)) for task in tasks]
        try:
            return await asyncio.gather(*running)
        finally:
            for each in running:
                each.cancel()

    async def _trial(self, task: Task) -> Trial:
        request = task.request(self._route.id)
        rating = (await self._rate(request)).probability_simple
        measured: list[Signals] = []

        def measure(scores: AnswerScores, text: str) -> None:
            if rating is not None:
                measured.append(Signals.measure(task.prompt, rating, scores, text))

        hold = Hold(OutputValidator(request, local=True, replaceable=True), measure)
        scored = with_system_prompt(replace(request, score_tokens=HOLD_TOKENS), self._system_prompt)
        shown = [released for batch in await self._generate(scored) if (released := hold.feed(batch))]
        reply = collect([event for batch in shown for event in batch])
        correct = isinstance(reply.end, Finished) and task.expect.met_by(reply)
        taken_over = isinstance(shown[0][-1], Failed) or not measured
        return Trial(str(task.id), task.category, correct, None if taken_over else measured[0])

    async def _rate(self, request: Request) -> Rating:
        state = TargetState(context_window=self._model.context_window)
        steps = self._classifier.rate(self._decider.routing_input(request, RequestContext(), lambda _: state))
        try:
            call = next(steps)
            while True:
                assert isinstance(call, ControlCall)
                call = steps.send(BufferedReply(self._route.text_target, await self._generate(call.request)))
        except StopIteration as done:
            rating: Rating = done.value
            return rating

    async def _generate(self, request: Request) -> list[list[Event]]:
        """Returns a whole reply. Raises if the worker is down, since that says nothing about the model's answers."""
        async with aclosing(self._model.generate(request)) as stream:
            batches = [batch async for batch in stream if batch]
        if isinstance(end := batches[-1][-1], Failed) and end.status == 503:
            raise MiniCPMError(f"The local model failed, so no rule was stored: {end.message}")
        return batches
