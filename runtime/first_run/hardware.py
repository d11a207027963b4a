"""Says which local model fits the GPU, and what a config will download."""

from minicpm_runtime.core.engine_options import AdapterInfo
from minicpm_runtime.core.specs import ProbeSpec
from minicpm_runtime.manifests import MODELS
from minicpm_runtime.runtime.plan import DETECTOR_BYTES, Plan, probe
from minicpm_runtime.store.store import Store

CANDIDATES = ("minicpm5-2b@q4_k_m", "minicpm5-1b@q8_0", "minicpm5-1b@q4_k_m")  # the most capable first
WORKING_BYTES = 3 << 29  # activations, and the KV cache for an agent's 32,768 tokens


def describe_adapter(adapter: AdapterInfo) -> str:
    memory = f"{adapter.default_budget_bytes / 1e9:.1f} GB for models" + ("" if adapter.memory_bytes else ", assumed")
    warning = " It is a software adapter, and slow: install your GPU's driver." if adapter.software else ""
    return f"{adapter.name} ({adapter.backend}) has {memory}.{warning}"


def recommend_model(adapter: AdapterInfo, with_detector: bool) -> str | None:
    """Returns the best model that leaves room for an agent's window, else the smallest, or None if that is too big."""
    free = adapter.default_budget_bytes - (DETECTOR_BYTES if with_detector else 0)
    roomy = (name for name in CANDIDATES if MODELS[name].size + WORKING_BYTES <= free)
    return next(roomy, CANDIDATES[-1] if MODELS[CANDIDATES[-1]].size < free else None)


def check_fit(plan: Plan) -> list[str]:
    """Tests each resident model on the adapter, from its header. Returns a line for each, or raises DeviceError."""
    store, lines = Store(), []
    for placement in (worker for worker in plan.workers.values() if not worker.on_demand):
        name, purpose = placement.model, ", which finds what to mask," if placement.role == "detector" else ""
        adapter, window = probe(ProbeSpec(placement.applied_to(plan.options), placement))
        facts = [f"fits, with a window of {window:,} tokens"] if window else []
        facts.append("is stored" if store.is_stored(name) else f"is a download of {MODELS[name].size / 1e9:.1f} GB")
        lines.append(f"{name}{purpose} {', and '.join(facts)}.")
        if placement.role == "detector" and adapter.software:
            lines.append("With no GPU it takes minutes over an agent's prompt. --no-detector masks by patterns alone.")
    return lines
