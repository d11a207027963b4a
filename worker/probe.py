"""A short-lived child that tests the adapter and a model's fit: before a long download, and for `doctor`."""

from contextlib import suppress

from minicpm_runtime.errors import DeviceError, MiniCPMError, ModelFileError
from minicpm_runtime.runtime.download import NetworkError
from minicpm_runtime.runtime.sources import locate
from minicpm_runtime.runtime.specs import KnownAnswer, ProbeSpec
from minicpm_runtime.runtime.store import Store
from minicpm_runtime.runtime.tether import Tether
from minicpm_runtime.wire import Ready
from minicpm_runtime.worker.engine import Hardware, check_fit
from minicpm_runtime.worker.gpu.device import shared_device
from minicpm_runtime.worker.gpu.self_test import self_test
from minicpm_runtime.worker.job import Job
from minicpm_runtime.worker.model import LocalModel


def probe(tether: Tether, spec: ProbeSpec) -> None:
    tether.follow()
    hardware = Hardware.detect(spec.options)
    device = shared_device(hardware.adapter.handle, hardware.limits, spec.options.checked_shaders)
    self_test(device, hardware.tuning, hardware.adapter.info.name)
    window = None
    if spec.model:
        header = None
        with suppress(NetworkError, ModelFileError):  # the download that follows explains these better
            header = locate(spec.model).header()
        window = check_fit(header, spec.options) if header else None
        if spec.known_answers:
            stored = Store().verify(spec.model)
            model = LocalModel.load(stored.path, stored.profile, spec.options)
            for answer in spec.known_answers:
                check_answer(model, answer)
    tether.report(Ready(adapter=hardware.adapter.info, context_window=window))


def check_answer(model: LocalModel, answer: KnownAnswer) -> None:
    prompt = model.chat.template.encode(model.chat.template.mark(answer.prompt))
    if answer.prompt_ids and prompt != answer.prompt_ids:
        raise MiniCPMError(f"{answer.prompt!r} became the tokens {prompt}, not {answer.prompt_ids}. Report this bug.")
    if answer.greedy_ids:
        reply = Tokens()
        model.engine.submit(Job(prompt, reply, max_tokens=len(answer.greedy_ids)))
        while model.engine.busy:
            model.engine.step()
        if reply != answer.greedy_ids:
            raise DeviceError(
                f"{answer.prompt!r} was continued with {reply}, not {answer.greedy_ids}. "
                "Update the GPU's driver, or pick another with --adapter."
            )


class Tokens(list[int]):
    def on_token(self, token: int, logprobs: object) -> None:
        self.append(token)

    def on_start(self, cached_tokens: int) -> None: ...

    def on_prefill(self, done: int, total: int) -> None: ...

    def on_end(self, ending: str) -> None: ...

    def on_error(self, error: MiniCPMError) -> None:
        raise error


if __name__ == "__main__":
    Tether().run("probe", ProbeSpec, probe)
