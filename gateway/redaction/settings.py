"""Defines the `[redaction]` table: what the operator adds to the built-in detectors, and exempts from them."""

import os
from dataclasses import field

from minicpm_runtime.gateway.patterns import compile_pattern, fault_in
from minicpm_runtime.gateway.redaction.findings import ModelKind
from minicpm_runtime.gateway.settings import Mistakes, Name, Prose, Table
from minicpm_runtime.manifests import DETECTOR_DEFAULT

SHORTEST_LITERAL = 2
NO_MODEL = "none"
MODEL_VARIABLE = "MINICPM_RUNTIME_REDACTION_MODEL"  # the default for a config that names no model


class RedactionSettings(Table):
    model: Name = field(default_factory=lambda: Name(os.environ.get(MODEL_VARIABLE) or DETECTOR_DEFAULT))
    kinds: list[ModelKind] = field(default_factory=lambda: ["secret", "person", "address", "account", "phone", "email"])
    patterns: list[Prose] = field(default_factory=list)
    literals: list[Prose] = field(default_factory=list)
    allow: list[Prose] = field(default_factory=list)
    phone_regions: list[str] = field(default_factory=lambda: ["CN"])

    def mistakes(self) -> Mistakes:
        """Yields what is wrong, without repeating a value, since these are the very things to be kept private."""
        if not self.kinds:
            yield "kinds", f'is empty; to mask by patterns alone, set model = "{NO_MODEL}"'
        for index, pattern in enumerate(self.patterns):
            from minicpm_runtime.gateway.redaction.detectors.operator import for_all_scripts  # loads RE2

            if fault := fault_in(pattern) or fault_in(for_all_scripts(pattern)):
                yield f"patterns[{index}]", fault
            elif compile_pattern(pattern).fullmatch(b""):
                yield f"patterns[{index}]", "matches empty text; make it need at least one character"
        for index, literal in enumerate(self.literals):
            if len(literal.strip()) < SHORTEST_LITERAL:
                yield f"literals[{index}]", "is one character, which would be masked inside every word; remove it"
        if self.phone_regions != RedactionSettings().phone_regions:
            from phonenumbers import SUPPORTED_REGIONS  # slow to import

            for index, region in enumerate(self.phone_regions):
                if region.upper() not in SUPPORTED_REGIONS:
                    yield f"phone_regions[{index}]", 'is not a region; use two-letter codes such as "US" or "GB"'
