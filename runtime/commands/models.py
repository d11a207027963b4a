"""The commands that manage models."""

from pathlib import Path

from click import argument, command, echo, option

from minicpm_runtime.runtime.commands.flags import PATH, json_flag


@command
@argument("name")
def pull(name: str) -> None:
    """Download and verify a model. A broken download resumes, and a damaged file is replaced."""
    from minicpm_runtime.store.progress import terminal_progress
    from minicpm_runtime.store.store import Store

    with terminal_progress() as progress:
        model = Store().pull(name, progress)
    echo(f"{name} is verified: {model.path}")


@command
@argument("path", type=PATH)
@option("--name", required=True, help="The name to serve it under.")
@option("--mmproj", type=PATH, help="The projector of a vision model.")
def approve(path: Path, name: str, mmproj: Path | None) -> None:
    """Check a model of your own, and let the daemon load it.

    PATH is a .gguf file, or the folder of a safetensors checkpoint. The approval holds while it stays unchanged.
    """
    from minicpm_runtime.store.progress import terminal_progress
    from minicpm_runtime.store.store import Store

    with terminal_progress() as progress:
        model = Store().approve(path, name, mmproj, progress)
    flag = "--vision-model" if model.mmproj else "--model"
    echo(f"Approved {model.path} as {name}.\nServe it with: minicpm-runtime start {flag} {name}")


@command
@json_flag
def models(as_json: bool) -> None:
    """List the models: the manifest's, yours, and partial ones."""
    import msgspec

    from minicpm_runtime.store.store import Store

    listing = Store().listing()
    if as_json:
        echo(msgspec.json.format(msgspec.json.encode(listing, enc_hook=str)))
        return
    width = max(len(row.name) for row in listing)
    rows = [(row.name, row.role, row.state, f"{row.size / 1e6:,.0f} MB", row.path or "") for row in listing]
    for name, role, state, size, path in [("NAME", "ROLE", "STATE", "SIZE", "FILE"), *rows]:
        echo(f"{name:{width}}  {role:6}  {state:9}  {size:>9}  {path}".rstrip())


@command
@argument("name")
def remove(name: str) -> None:
    """Delete a stored model, or withdraw an approval. Your own files stay."""
    from minicpm_runtime.store.progress import terminal_progress
    from minicpm_runtime.store.store import Store

    with terminal_progress() as progress:
        kept = Store().remove(name, progress)
    echo(" ".join([f"Removed {name}.", *(f"Your file {path} was left in place." for path in kept)]))


COMMANDS = (pull, approve, models, remove)
