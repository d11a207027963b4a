"""Which workers run on which adapter, and how they share its memory."""

from collections.abc import Mapping, Sequence

from minicpm_runtime.core.specs import Placement

VISION_WORKING_BYTES = 1 << 30  # the tower's activations, the cache and state snapshots


def place(
    text: Sequence[str], vision: Sequence[str], adapters: Sequence[str | None], sizes: Mapping[str, int]
) -> dict[str, Placement]:
    """Every text model on every adapter, sharing it by size; the vision models on the first."""
    spare = sum(sizes[name] + VISION_WORKING_BYTES for name in vision)
    total = sum(sizes[name] for name in text) or 1
    workers = {}
    for name in text:
        for index, adapter in enumerate(adapters):
            share = sizes[name] / total / adapters.count(adapter)
            workers[f"{name}#{index}"] = Placement(name, "text", adapter, share, spare if adapter == adapters[0] else 0)
    return workers | {name: Placement(name, "vision", adapters[0], 1 / len(vision)) for name in vision}
