import pytest

from minicpm_runtime.gateway.redaction import redactor
from minicpm_runtime.gateway.redaction.memory import Memory


@pytest.fixture(autouse=True)
def fresh_memory(monkeypatch):
    """What one test finds must not be masked in the next."""
    monkeypatch.setattr(redactor, "PROCESS_MEMORY", Memory())
