"""The commands that manage models and the key. Each imports what it needs, so that --help stays quick."""

from pathlib import Path
from typing import Annotated

import typer

Name = Annotated[str, typer.Argument(metavar="NAME", help="A name that `models` lists.")]


def pull(name: Name) -> None:
    """Download and verify a model. A broken download resumes, and a damaged file is replaced."""
    from minicpm_runtime.runtime.progress import terminal_progress
    from minicpm_runtime.runtime.store import Store

    with terminal_progress() as progress:
        model = Store().pull(name, progress)
    typer.echo(f"{name} is verified: {model.path}")


def approve(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A .gguf file, or a safetensors checkpoint's folder.")],
    name: Annotated[str, typer.Option(help="The name to serve it under.")],
    mmproj: Annotated[Path | None, typer.Option(help="The projector of a vision model.")] = None,
) -> None:
    """Check a model of your own, and let the daemon load it for as long as it stays unchanged."""
    from minicpm_runtime.runtime.progress import terminal_progress
    from minicpm_runtime.runtime.store import Store

    with terminal_progress() as progress:
        model = Store().approve(path, name, mmproj, progress)
    flag = "--vision-model" if model.mmproj else "--model"
    typer.echo(f"Approved {model.path} as {name}.\nServe it with: minicpm-runtime start {flag} {name}")


def models(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the manifest's models, your approved ones, and unfinished downloads."""
    import msgspec

    from minicpm_runtime.runtime.store import Store

    listing = Store().listing()
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(listing, enc_hook=str)))
        return
    width = max(len(row.name) for row in listing)
    rows = [(row.name, row.role, row.state, f"{row.size / 1e6:,.0f} MB", row.path or "") for row in listing]
    for name, role, state, size, path in [("NAME", "ROLE", "STATE", "SIZE", "FILE"), *rows]:
        typer.echo(f"{name:{width}}  {role:6}  {state:9}  {size:>9}  {path}".rstrip())


def remove(name: Name) -> None:
    """Delete a downloaded or converted model, or withdraw an approval. Your own files stay."""
    from minicpm_runtime.runtime.progress import terminal_progress
    from minicpm_runtime.runtime.store import Store

    with terminal_progress() as progress:
        kept = Store().remove(name, progress)
    typer.echo(" ".join([f"Removed {name}.", *(f"Your file {path} was left in place." for path in kept)]))


def key() -> None:
    """Print the API key that callers must send."""
    from minicpm_runtime.runtime.home import api_key

    typer.echo(api_key())


COMMANDS = (pull, approve, models, remove, key)
