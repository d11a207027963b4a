"""Checks that a file from outside the manifest is a supported model, before it is stored or approved."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.core.errors import InvalidRequestError, ModelFileError
from minicpm_runtime.core.profile import Profile, check_sampling
from minicpm_runtime.formats.architectures import read_config
from minicpm_runtime.formats.chat_template import ChatTemplate
from minicpm_runtime.formats.encoders import encoder_class, read_tokenizer
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.formats.llama import STOP_IDS_KEY
from minicpm_runtime.formats.projector import matching_projector
from minicpm_runtime.formats.tokenizer import Tokenizer

_SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def check_files(paths: Sequence[Path]) -> Profile:
    """Checks a model in one file, or a vision model and its projector, and returns its profile."""
    headers = [GgufFile.open(path) for path in paths]
    return check_vision_model(*headers) if len(headers) > 1 else check_model(*headers)


def check_model(file: GgufFile) -> Profile:
    """Checks a text model's or an encoder's tensors, tokenizer and any chat template, from the header alone."""
    if encoder := encoder_class(file):
        read_tokenizer(file, encoder.from_gguf(file))
        return Profile()
    read_config(file, text_only=True)
    _check_chat_template(file)
    return declared_profile(file)


def check_vision_model(file: GgufFile, projector: GgufFile) -> Profile:
    matching_projector(projector, file)
    read_config(file)
    _check_chat_template(file)
    return declared_profile(file)


def _check_chat_template(file: GgufFile) -> None:
    try:
        ChatTemplate(file.metadata.get("tokenizer.chat_template"), Tokenizer(file.metadata))
    except ModelFileError as error:
        raise ModelFileError(f"{file.path}: {error}") from error


def declared_profile(file: GgufFile) -> Profile:
    """Returns the sampling settings and stop ids that the file itself recommends."""
    sampling = {name: file.metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING_KEYS.items()}
    # Zero and below mean "off", and rounding undoes the noise of float32.
    used = {name: round(value, 6) for name, value in sampling.items() if isinstance(value, int | float) and value > 0}
    try:
        stop_ids = msgspec.convert(file.metadata.get(STOP_IDS_KEY, ()), tuple[int, ...])
        defaults = msgspec.convert(used, Sampling)
        check_sampling(defaults)
    except (msgspec.ValidationError, InvalidRequestError) as error:
        fault = str(error).removesuffix(".")
        raise ModelFileError(f"{file.path} has invalid generation settings: {fault}. Convert it again.") from error
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and not all(0 <= token < len(tokens) for token in stop_ids):
        raise ModelFileError(f"{file.path} names a stop token outside its vocabulary. Convert it again.")
    return Profile(stop_ids, defaults)
