"""The models that load without an approval, as listed in models.toml."""

from importlib import resources

import msgspec

from minicpm_runtime.core.profile import Profile
from minicpm_runtime.core.wire import Role

DAEMON_DEFAULT = "minicpm5-1b@f16"
LIBRARY_DEFAULT = "minicpm5-2b@q4_k_m"
VISION_DEFAULT = "minicpm-v-4.6"
DETECTOR_DEFAULT = "privacy-filter"
EMBEDDING_DEFAULT = "all-minilm-l6-v2"
QUICK_TRY = "smollm2-135m"


class Pin(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    size: int
    sha256: str


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    repo: str
    revision: str
    files: tuple[Pin, ...]  # a GGUF file, then its projector if it has one; or a safetensors checkpoint
    profile: Profile = Profile()
    role: Role = "text"

    @property
    def size(self) -> int:
        return sum(pin.size for pin in self.files)

    @property
    def is_checkpoint(self) -> bool:
        return not self.files[0].name.endswith(".gguf")


MODELS = msgspec.toml.decode(resources.files(__name__).joinpath("models.toml").read_bytes(), type=dict[str, Entry])
