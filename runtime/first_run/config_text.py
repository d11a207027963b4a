"""The text of the config that `init` writes."""

import json
from dataclasses import dataclass

from minicpm_runtime.gateway.policy.verdict import Policy
from minicpm_runtime.gateway.settings import ClientSettings
from minicpm_runtime.manifests import VISION_DEFAULT

ROUTE_IDS: dict[Policy, str] = {"local_only": "local", "cloud_redacted": "redacted", "cloud_allowed": "cloud"}
ASSUMED_WINDOW = 128_000  # without one, agents would be told the local model's window


@dataclass(frozen=True)
class CloudModel:
    client: ClientSettings
    id: str
    context_window: int | None  # None if the provider did not say


def config_text(policy: Policy, local_model: str | None, cloud: CloudModel | None, with_detector: bool) -> str:
    """Returns a config with a route for each policy, from the strictest up to `policy`."""
    sections = [
        "# Written by `minicpm-runtime init`. After an edit, check it with `minicpm-runtime start --dry-run`.\n"
        "schema_version = 1",
        f'[runtime]\ndefault_route = "{ROUTE_IDS[policy]}"',
    ]
    if local_model:
        sections.append(f'[targets.text]\nid = {_quoted(local_model)}\nllm_client = "runtime"')
        sections.append(
            f'[targets.vision]  # downloaded and loaded when an image first needs it\nid = "{VISION_DEFAULT}"\n'
            'llm_client = "runtime"'
        )
    if cloud:
        sections += [_client(cloud.client), _cloud_target(cloud)]
    policies = list(ROUTE_IDS)
    for each in policies[0 if local_model else 1 : policies.index(policy) + 1]:
        sections.append(_local_first_route(each) if local_model else _cloud_route(each))
    if cloud:
        detector = "" if with_detector else '\nmodel = "none"  # patterns alone; remove this for the learned detector'
        sections.append(f'[redaction]\nliterals = []  # more to mask, such as "Project Bluebird"{detector}')
    return "\n\n".join(sections) + "\n"


def _client(client: ClientSettings) -> str:
    lines = ["[llm_clients.cloud]"]
    if client.provider:
        lines.append(f'provider = "{client.provider}"')
    lines += [f'format = "{client.format}"', f"base_url = {_quoted(client.base_url)}"]
    if client.api_key_env:
        lines.append(f"api_key_env = {_quoted(client.api_key_env)}  # the variable's name, never the key")
    return "\n".join(lines)


def _cloud_target(cloud: CloudModel) -> str:
    remark = "" if cloud.context_window else "  # assumed: set it to the model's own"
    return (
        f'[targets.strong]\nid = {_quoted(cloud.id)}\nllm_client = "cloud"\n'
        f"context_window = {cloud.context_window or ASSUMED_WINDOW}{remark}\n"
        "# With your prices for a million tokens, `status` shows the spend and the saving:\n"
        "# prices = { input = 3, output = 15, cache_read = 0.3, cache_write = 3.75 }"
    )


def _local_first_route(policy: Policy) -> str:
    comment = {
        "local_only": "Nothing leaves this machine. The local model tries everything.",
        "cloud_redacted": "What the local model cannot do goes to the cloud, with the secrets that are found masked.",
        "cloud_allowed": "What the local model cannot do goes to the cloud as it came.",
    }[policy]
    last = "attempt_locally = true" if policy == "local_only" else 'strong_target = "strong"'
    keys = f'type = "capability_router"\npolicy = "{policy}"\ntext_target = "text"\nvision_target = "vision"\n{last}'
    return _route(policy, comment, keys)


def _cloud_route(policy: Policy) -> str:
    keys = 'type = "passthrough"\ntarget = "strong"'
    if policy == "cloud_allowed":
        return _route(policy, "Everything goes to the cloud as it came.", keys)
    comment = "Everything goes to the cloud, with the secrets that are found masked."
    return _route(policy, comment, f'{keys}\npolicy = "{policy}"')


def _route(policy: Policy, comment: str, keys: str) -> str:
    return f'# {comment}\n[routes.{ROUTE_IDS[policy]}]\nid = "{ROUTE_IDS[policy]}"\n{keys}'


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # for printable text, a JSON string is a TOML string
