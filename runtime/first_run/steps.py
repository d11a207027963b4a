"""The steps of `init`. Nothing is written until every question is answered and every check has passed."""

import itertools
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import click
import msgspec

from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.core.errors import ConfigError, MiniCPMError
from minicpm_runtime.core.home import default_config_path, write_atomically
from minicpm_runtime.core.instance import running_daemon
from minicpm_runtime.core.specs import ProbeSpec
from minicpm_runtime.gateway.config.reader import closest, suggestion
from minicpm_runtime.gateway.policy.verdict import Policy
from minicpm_runtime.protocols.providers import PROVIDERS
from minicpm_runtime.runtime.first_run import NO_MODEL, OTHER_PROVIDER, hardware
from minicpm_runtime.runtime.first_run.config_text import ROUTE_IDS, CloudModel, config_text
from minicpm_runtime.runtime.first_run.provider import check_key, make_client
from minicpm_runtime.runtime.first_run.questions import ask, choose
from minicpm_runtime.runtime.plan import Overrides, plan_from_text, probe
from minicpm_runtime.store.store import Store

POLICIES = {
    "local_only": "Nowhere: nothing leaves this machine",
    "cloud_redacted": "To a cloud model, with the secrets that are found masked",
    "cloud_allowed": "To a cloud model, as it came",
}
DEFAULT_POLICY: Policy = "cloud_redacted"
MIN_KEY_CHARS = 12  # a shorter key is a dummy, such as "ollama", which may be part of an answer by chance


@dataclass(frozen=True, kw_only=True)
class Flags:
    policy: Policy | None
    provider: str | None
    base_url: str | None
    api_key_env: str | None
    cloud_model: str | None
    model: str | None
    no_detector: bool
    calibrate: bool | None
    yes: bool

    @property
    def may_ask(self) -> bool:
        return not self.yes and sys.stdin.isatty() and sys.stdout.isatty()


def run(flags: Flags) -> None:
    path = default_config_path()
    if not flags.may_ask:
        _require_flags(flags, path)
    elif path.exists():
        click.confirm(f"{path} exists. Replace it, and keep a copy?", abort=True)
    policy = _choose_policy(flags)
    cloud = None if policy == "local_only" else _choose_cloud_model(flags)
    model = _choose_local_model(flags, policy)
    text = config_text(policy, model, cloud, not flags.no_detector)
    if cloud and _holds_key(cloud):
        raise ConfigError("one of the answers holds the key itself, which never goes into the config")
    plan = plan_from_text(text, str(path), Overrides())
    for line in hardware.check_fit(plan):
        click.echo(line)
    _write(path, text)
    click.echo("\n".join(["Routes:", *(f"  {route}" for route in plan.routes)]))
    if model and cloud:
        _offer_calibration(flags, ROUTE_IDS[policy])
    elif flags.calibrate:
        click.echo("There is nothing to calibrate, since no route chooses between a local model and the cloud.")
    restart = "stop && minicpm-runtime " if running_daemon() else ""
    where = f", in a shell that exports {cloud.client.api_key_env}" if cloud and cloud.client.api_key_env else ""
    click.echo(f"\nNext{where}:\n  minicpm-runtime {restart}start")
    click.echo('and then, in another:\n  eval "$(minicpm-runtime connect claude-code)"    # or: codex, opencode')


def _require_flags(flags: Flags, path: Path) -> None:
    """Names all the flags that stand for questions which cannot be asked."""
    needed: dict[str, object] = {"--policy": flags.policy or flags.yes}
    if flags.policy != "local_only":
        has_address = flags.base_url or not flags.provider or _usual_url(flags.provider)
        needed |= {"--provider": flags.provider, "--base-url": has_address, "--cloud-model": flags.cloud_model}
    needed[f"--yes (to replace {path})"] = flags.yes or not path.exists()
    if missing := [flag for flag, given in needed.items() if not given]:
        cause = "--yes asks no questions" if flags.yes else "there is no terminal to ask on"
        raise click.UsageError(f"{cause}, so give {', '.join(missing)}")


def _choose_policy(flags: Flags) -> Policy:
    policy = flags.policy or DEFAULT_POLICY
    if flags.may_ask and not flags.policy:
        answer = choose("Where may work go that the local model cannot do?", POLICIES, DEFAULT_POLICY)
        policy = msgspec.convert(answer, Policy)
    if policy == "local_only" and flags.model == NO_MODEL:
        raise click.UsageError(f"local_only needs a local model, so it cannot have --model {NO_MODEL}")
    if policy == "local_only" and (flags.provider or flags.base_url or flags.api_key_env or flags.cloud_model):
        click.echo("Under local_only no provider is called, so none is checked or written.")
    return policy


def _usual_url(provider: str) -> str | None:
    return PROVIDERS[provider].base_url if provider in PROVIDERS else None


def _choose_cloud_model(flags: Flags) -> CloudModel:
    options = {name: row.key_variable or "your own server" for name, row in PROVIDERS.items()}
    options[OTHER_PROVIDER] = "any server of OpenAI's Chat protocol"
    provider = flags.provider or choose("Which provider? Its key is read from the variable shown.", options)
    base_url = flags.base_url or _usual_url(provider) or ask("Its base URL")
    key_variable = flags.api_key_env
    if provider == OTHER_PROVIDER and flags.may_ask and not key_variable and click.confirm("Does it need a key?", True):
        key_variable = ask("The name of the variable that holds the key")
    client = make_client(provider, base_url, key_variable)
    outcome, windows = check_key(client)
    click.echo(outcome)
    name = (flags.cloud_model or ask("The cloud model's id (Tab lists them)", windows)).strip()
    if windows and name not in windows:  # no error, since a list may leave out aliases and deployments
        similar = closest(name, windows)
        click.echo("The provider does not list that model." + (f" The nearest is {similar}." if similar else ""))
        if flags.may_ask and similar and click.confirm(f"Use {similar}?"):
            name = similar
    return CloudModel(client, name, windows.get(name))


def _choose_local_model(flags: Flags, policy: Policy) -> str | None:
    if flags.model == NO_MODEL:
        return None
    store = Store()
    names = [name for name in store.names() if store.role(name) == "text"]
    if flags.model and flags.model not in names:
        raise ConfigError(f"--model: {flags.model} is no text model; {suggestion(flags.model, [*names, NO_MODEL])}")
    adapter, _ = probe(ProbeSpec(EngineOptions()))
    click.echo(hardware.describe_adapter(adapter))
    best = hardware.recommend_model(adapter, with_detector=policy != "local_only" and not flags.no_detector)
    if flags.model:
        return flags.model
    if best is None and (policy == "local_only" or not flags.may_ask):
        raise MiniCPMError(f"no MiniCPM model fits; name a smaller one with --model, or give --model {NO_MODEL}")
    if not flags.may_ask:
        return best
    options = {name: "the best fit" if name == best else "" for name in hardware.CANDIDATES}
    options |= {name: "stored" for name in names if store.is_stored(name) and name != best}
    if policy != "local_only":
        options[NO_MODEL] = "everything goes to the cloud"
    chosen = choose("Which local model?", options, best or NO_MODEL)
    return None if chosen == NO_MODEL else chosen


def _holds_key(cloud: CloudModel) -> bool:
    key, answers = cloud.client.api_key or "", (cloud.client.base_url, cloud.id)
    return len(key) >= MIN_KEY_CHARS and any(key in answer for answer in answers)


def _write(path: Path, text: str) -> None:
    if path.exists():
        copies = (path.with_name(f"config.{number}.toml") for number in itertools.count(1))
        copy = next(each for each in copies if not each.exists())
        write_atomically(copy, path.read_bytes())
        click.echo(f"The earlier config is now {copy}.")
    write_atomically(path, text.encode())
    click.echo(f"\nWrote {path}.")


def _offer_calibration(flags: Flags, route: str) -> None:
    wanted = flags.calibrate
    if wanted is None and flags.may_ask:
        click.echo("\nCalibration runs graded tasks on the local model alone, to learn which of its replies to keep.")
        wanted = click.confirm("Download what is missing, and calibrate now? Ctrl-C skips it.", True)
    command = [sys.executable, "-P", "-m", "minicpm_runtime.runtime.cli", "calibrate", "--route", route]
    with suppress(KeyboardInterrupt):  # Ctrl-C skips this step alone, since the config is written
        if wanted and subprocess.run(command).returncode:
            raise MiniCPMError("the config is written, but calibration failed; run `minicpm-runtime calibrate` again")
        if wanted:
            return
    click.echo("\nTo keep more work local, run `minicpm-runtime calibrate`. It calls no cloud model.")
