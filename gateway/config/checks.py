"""Finds the mistakes that show only when a config's tables are read together."""

from collections.abc import Iterator
from itertools import combinations

from minicpm_runtime.gateway.config.reader import TableReader, join
from minicpm_runtime.gateway.settings import RUNTIME_CLIENT, ClientSettings, Mistakes, TargetSettings
from minicpm_runtime.gateway.strategies.base import Route


def check_between_tables(
    reader: TableReader,
    clients: dict[str, ClientSettings],
    targets: dict[str, TargetSettings],
    routes: dict[str, Route],
) -> None:
    if RUNTIME_CLIENT in clients:
        reader.note(f"llm_clients.{RUNTIME_CLIENT}", "is the built-in client for local models; rename this one")
    first_with_model: dict[tuple[str, str], TargetSettings] = {}
    for name, target in targets.items():
        first = first_with_model.setdefault((target.llm_client, target.id), target)
        if (first.extra_body, first.reasoning_effort) != (target.extra_body, target.reasoning_effort):
            advice = "an earlier target has this id and client, with another extra_body or reasoning_effort"
            reader.note(join("targets", name), f"{advice}; make them the same, or add a second client")
        for key, advice in _target_mistakes(target, clients.get(target.llm_client)):
            reader.note(f"{join('targets', name)}.{key}", advice)
    first_with_id: dict[str, str] = {}
    for name, route in routes.items():
        key = join("routes", name)
        if (first_key := first_with_id.setdefault(route.id, key)) != key:
            reader.note(f"{key}.id", f"is also the id of {first_key}; give each route its own")
        for advice in dict.fromkeys(_route_mistakes(route, clients, targets)):
            reader.note(key, advice)
        roles = ["text_target", "vision_target", *(["embedding_target"] if route.data_policy == "local_only" else [])]
        for role in roles if route.data_policy else ():
            local = targets.get(getattr(route, role, ""))
            if local and local.llm_client in clients and not is_trusted(local, clients):
                advice = f"is outside the trust boundary; if {join('llm_clients', local.llm_client)} is your own server"
                reader.note(f"{key}.{role}", f"{advice}, and passes nothing on, give it trusted = true")


def is_trusted(target: TargetSettings, clients: dict[str, ClientSettings]) -> bool:
    """Whether a target is inside the trust boundary. Loopback is not enough: tunnels and proxies listen there."""
    return target.local or clients[target.llm_client].trusted


def _route_mistakes(
    route: Route, clients: dict[str, ClientSettings], targets: dict[str, TargetSettings]
) -> Iterator[str]:
    """Finds conflicts among a route's targets. Headers and logs name a target by model id, so ids must be unique."""
    judges = [*route.judge_targets, *(route.delegate.judge_targets if route.delegate else ())]
    used = {name: targets[name] for name in (*route.reachable_targets, *judges) if name in targets}
    for (name, target), (other_name, other) in combinations(used.items(), 2):
        if target.id != other.id:
            continue
        both = f"the targets {name} and {other_name} share the id {target.id}"
        if target.llm_client != other.llm_client:
            yield f"{both} on two clients; give them different ids, or routes of their own"
        elif {name, other_name} <= {*route.reachable_targets} and target.system_prompt != other.system_prompt:
            yield f"{both} but not their system_prompt; make the prompts the same, or use separate routes"
    buffered = used.get(route.buffered_target or "")
    if buffered and buffered.system_prompt and any(used[name].id == buffered.id for name in judges if name in used):
        yield f"{route.buffered_target} has a system_prompt and shares its id with the judge; remove the prompt"
    used_clients = [clients[target.llm_client] for target in used.values() if target.llm_client in clients]
    if len({client.codec.family for client in used_clients if client.forward_auth}) > 1:
        yield "would forward one credential to both OpenAI and Anthropic clients; split the route"


def _target_mistakes(target: TargetSettings, client: ClientSettings | None) -> Mistakes:
    if target.reasoning_effort and client and not client.codec.set_effort:
        yield "reasoning_effort", "an Anthropic client has no such setting; put output_config in extra_body"
    if target.local:
        for key in ("extra_body", "omit_fields", "reasoning_effort"):
            if getattr(target, key):
                yield key, "applies to HTTP clients only; remove it, and send such settings with the request"
        if target.prices:
            yield "prices", "a local model costs nothing; put prices on the cloud's target, which also gives the saving"
