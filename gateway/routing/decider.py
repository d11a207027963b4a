"""Chooses a target for a request. It makes no call itself, so a host with its own clients can use it alone."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from minicpm_runtime.core.conversation import Request, media_in
from minicpm_runtime.core.errors import InvalidRequestError, MiniCPMError
from minicpm_runtime.core.events import Event, Failed
from minicpm_runtime.gateway.config.file import Config
from minicpm_runtime.gateway.context import RequestContext
from minicpm_runtime.gateway.monitoring.metrics import Metrics
from minicpm_runtime.gateway.settings import TargetSettings
from minicpm_runtime.gateway.strategies.base import Decision, Route, RoutingInput, Strategy
from minicpm_runtime.gateway.strategies.effects import BufferAnswer, BufferedReply, ControlCall, Effect
from minicpm_runtime.gateway.strategies.history import with_system_prompt
from minicpm_runtime.gateway.target import TargetState

HostCall = Callable[[TargetSettings, Request], str | list[Event]]


class UnknownRouteError(InvalidRequestError):
    code = "model_not_found"
    status = 404


class UnsupportedCapabilityError(InvalidRequestError):
    code = "unsupported_capability"


class Plan(Struct):
    """A decision, for a host that makes the calls itself."""

    attempts: list[tuple[TargetSettings, Request]]  # the choice, then its fallbacks, each with what to send it
    rationale: str
    reply: BufferedReply | None  # set if deciding has already produced the answer


class Decider:
    def __init__(
        self, config: Config, metrics: Metrics | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._config = config
        self._metrics = metrics or Metrics()
        self._clock = clock
        self._strategies: dict[Hashable, Strategy] = {}

    def route(self, model: str) -> Route:
        if route := self._config.find_route(model):
            return route
        served = ", ".join(sorted(self._config.routes)) or "none"
        raise UnknownRouteError(f"model {model[:200]!r} is not served here; the models are: {served}", "model")

    def admit(self, request: Request) -> Route:
        """Returns the request's route. Raises if the route declares that it cannot do what the request asks."""
        route = self.route(request.model)
        if route.tool_calling is False and request.tools:
            raise UnsupportedCapabilityError(f"model {route.id!r} does not call tools", "tools")
        if route.reasoning is False and _asks_for_reasoning(request):
            raise UnsupportedCapabilityError(f"model {route.id!r} does not support reasoning", "reasoning")
        if route.vision is False and any(media.kind in ("image", "video") for media in media_in(request)):
            raise UnsupportedCapabilityError(f"model {route.id!r} does not support vision", "messages")
        return route

    def strategy_for(self, route: Route, context: RequestContext) -> tuple[Route, Strategy]:
        """Returns the route that decides, which for a sub-agent may be the delegate, and its strategy.

        Each API key has strategies of its own, so that no caller can read or steer another's sessions.
        """
        deciding = route.delegate if route.delegate and context.session.delegated else route
        key = route.id, deciding is route, context.key_id
        if key not in self._strategies:
            self._strategies[key] = deciding.strategy()
        return deciding, self._strategies[key]

    def routing_input(
        self, request: Request, context: RequestContext, state_of: Callable[[str], TargetState]
    ) -> RoutingInput:
        return RoutingInput(request, context, self._clock(), self._config.targets, state_of, self._metrics)

    def decide(self, request: Request, call: HostCall | None = None, headers: Mapping[str, str] | None = None) -> Plan:
        """Chooses targets for a request. `call` gets any whole reply that deciding needs, or raises."""
        context = RequestContext(headers={name.lower(): value for name, value in (headers or {}).items()})
        route = self.admit(request)
        if route.data_policy:
            raise TypeError(f"the route {route.id!r} has a data policy, which only `open_router` can enforce")
        _, strategy = self.strategy_for(route, context)
        effects = strategy(self.routing_input(request, context, lambda _: TargetState()))
        if isinstance(effects, Decision):
            return self._plan(effects)
        try:
            effect = next(effects)
            while True:
                if call is None:
                    raise TypeError(f"the route {request.model!r} consults a model, so pass `call`")
                effect = effects.send(self._perform(effect, call))
        except StopIteration as done:
            return self._plan(done.value)

    def _plan(self, decision: Decision) -> Plan:
        targets = [self._config.targets[name] for name in decision.targets]
        attempts = [(target, with_system_prompt(decision.request, target.system_prompt)) for target in targets]
        reply = BufferedReply(None, [[decision.refusal]]) if decision.refusal else decision.reply
        return Plan(attempts, decision.rationale, reply)

    def _perform(self, effect: Effect[Any], call: HostCall) -> BufferedReply:
        match effect:
            case ControlCall(targets, request):
                return self._ask_host(call, targets, request)
            case BufferAnswer(target, request):
                prompt = self._config.targets[target].system_prompt
                return self._ask_host(call, [target], with_system_prompt(request, prompt))
        raise TypeError(f"only `open_router` can carry out {type(effect).__name__}")

    def _ask_host(self, call: HostCall, targets: Sequence[str], request: Request) -> BufferedReply:
        """Returns the reply of the first target that does not fail, or else the last failure."""
        for name in targets:
            try:
                result = call(self._config.targets[name], request)
            except MiniCPMError as error:
                result = [Failed.from_error(error)]
            except Exception as error:  # the host's client may raise anything
                result = [Failed.of_upstream(f"{type(error).__name__}: {error}")]
            reply = BufferedReply.of_text(name, result) if isinstance(result, str) else BufferedReply(name, [result])
            if reply.failure is None:
                break
        return reply


def _asks_for_reasoning(request: Request) -> bool:
    return bool(request.thinking) or request.effort not in (None, "none")
