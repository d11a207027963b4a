"""The command `init`."""

from typing import Any

from click import Choice, command, option

from minicpm_runtime.protocols.providers import PROVIDERS
from minicpm_runtime.runtime.commands.flags import NAME
from minicpm_runtime.runtime.first_run import NO_MODEL, OTHER_PROVIDER


@command
@option(
    "--policy",
    type=Choice(["local_only", "cloud_redacted", "cloud_allowed"]),
    help="The loosest policy to write a route for, and the default one.",
)
@option("--provider", type=Choice([*PROVIDERS, OTHER_PROVIDER], case_sensitive=False), help="The cloud's provider.")
@option("--base-url", type=NAME, metavar="URL", help="In place of the provider's usual one.")
@option("--api-key-env", type=NAME, help="The variable that holds the key, in place of the provider's usual one.")
@option("--cloud-model", type=NAME, metavar="ID", help="The cloud model, as its provider names it.")
@option("--model", type=NAME, help=f"The local model, in place of the best that fits; or `{NO_MODEL}`.")
@option("--no-detector", is_flag=True, help="Mask by patterns alone, without the learned detector and its download.")
@option("--calibrate/--no-calibrate", default=None, help="Run `calibrate` at the end. Left out, it asks if it may.")
@option("--yes", is_flag=True, help="Ask nothing: take the defaults, and replace an existing config, keeping a copy.")
def init(**flags: Any) -> None:
    """Write the config that `start` reads: a local model, a cloud model, and what may go there.

    It asks for whatever the flags leave out, checks the GPU and the provider's key, and never stores that key.
    """
    from minicpm_runtime.runtime.first_run.steps import Flags, run

    run(Flags(**flags))
