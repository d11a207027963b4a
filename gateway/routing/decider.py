"""Chooses a target for a request. It makes no call itself, so a host with its own clients can use it alone."""

import time
from collections.abc import Callable, Mapping

from msgspec import Struct

from minicpm_runtime.core.conversation import Request, media_in
from minicpm_runtime.core.errors import InvalidRequestError, MiniCPMError
from minicpm_runtime.core.events import Event, Failed
from minicpm_runtime.gateway.config.file import Config
from minicpm_runtime.gateway.monitoring.metrics import Metrics
from minicpm_runtime.gateway.session import Session
from minicpm_runtime.gateway.settings import TargetSettings
from minicpm_runtime.gateway.strategies.base import Call, Decision, Reply, Route, Steps, Strategy, Surroundings, Turn
from minicpm_runtime.gateway.strategies.history import with_system_prompt

HostCall = Callable[[TargetSettings, Request], str | list[Event]]


class UnknownRouteError(InvalidRequestError):
    code = "model_not_found"
    status = 404


class UnsupportedCapabilityError(InvalidRequestError):
    code = "unsupported_capability"


class Plan(Struct):
    attempts: list[tuple[TargetSettings, Request]]  # the choice, then its fallbacks, each with what to send it
    rationale: str
    reply: Reply | None  # where deciding has already produced the answer


class Decider:
    def __init__(
        self, config: Config, metrics: Metrics | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._config = config
        self._metrics = metrics or Metrics()
        self._clock = clock
        self._strategies = {name: route.strategy() for name, route in config.routes.items()}
        self._delegated: dict[str, tuple[Route, Strategy]] = {
            name: (route.delegate, route.delegate.strategy()) for name, route in config.routes.items() if route.delegate
        }

    def route(self, model: str) -> Route:
        if route := self._config.routes.get(model):
            return route
        served = ", ".join(sorted(self._config.routes)) or "none"
        raise UnknownRouteError(f"model {model[:200]!r} is not served here; the models are: {served}", "model")

    def admit(self, request: Request) -> Route:
        """The request's route, unless that declares it cannot do what the request asks."""
        route = self.route(request.model)
        if route.tool_calling is False and request.tools:
            raise UnsupportedCapabilityError(f"model {route.id!r} does not call tools", "tools")
        if route.reasoning is False and _asks_for_reasoning(request):
            raise UnsupportedCapabilityError(f"model {route.id!r} does not support reasoning", "reasoning")
        if route.vision is False and any(media.kind in ("image", "video") for media in media_in(request)):
            raise UnsupportedCapabilityError(f"model {route.id!r} does not support vision", "messages")
        return route

    def begin(
        self, route: Route, request: Request, session: Session, live: Surroundings
    ) -> tuple[Decision | Steps[Decision], bool]:
        """A decision or the steps to one, and whether those must wait for the session's earlier requests."""
        strategy = self._strategies[route.id]
        if route.id in self._delegated and session.delegated:
            route, strategy = self._delegated[route.id]
        turn = Turn(request, session, self._clock(), self._config.targets, self._metrics, live)
        return strategy(turn), route.takes_turns

    def decide(self, request: Request, call: HostCall | None = None, headers: Mapping[str, str] | None = None) -> Plan:
        """`call` gets a judge's or a draft's whole reply from a target, and raises if it cannot."""
        session = Session({name.lower(): value for name, value in (headers or {}).items()})
        route = self.admit(request)
        if route.data_policy:
            raise TypeError(f"the route {route.id!r} has a data policy, which only `open_router` can enforce")
        outcome, _ = self.begin(route, request, session, Surroundings())
        if isinstance(outcome, Decision):
            return self._plan(outcome)
        try:
            needed = next(outcome)
            while True:
                if call is None:
                    raise TypeError(f"the route {request.model!r} consults a model, so pass `call`")
                needed = outcome.send(self._ask_host(call, needed))
        except StopIteration as done:
            return self._plan(done.value)

    def _plan(self, decision: Decision) -> Plan:
        targets = [self._config.targets[name] for name in decision.targets]
        attempts = [(target, with_system_prompt(decision.request, target.system_prompt)) for target in targets]
        return Plan(attempts, decision.rationale, decision.reply)

    def _ask_host(self, call: HostCall, needed: Call) -> Reply:
        for name in needed.targets:
            target = self._config.targets[name]
            request = with_system_prompt(needed.request, None if needed.judge else target.system_prompt)
            try:
                result = call(target, request)
            except MiniCPMError as error:
                result = [Failed.from_error(error)]
            except Exception as error:  # the host's client may raise anything
                result = [Failed.of_upstream(f"{type(error).__name__}: {error}")]
            reply = Reply.of_text(name, result) if isinstance(result, str) else Reply(name, [result])
            if reply.failure is None:
                break
        return reply


def _asks_for_reasoning(request: Request) -> bool:
    return bool(request.thinking) or request.effort not in (None, "none")
