"""A short-lived process that tests the adapter and a model's fit, before a long download and for `doctor`."""

from minicpm_runtime.core.errors import DeviceError, MiniCPMError
from minicpm_runtime.core.specs import KnownAnswer, Placement, ProbeSpec, WorkerSpec
from minicpm_runtime.core.supervisor_channel import SupervisorChannel
from minicpm_runtime.core.wire import Ready
from minicpm_runtime.store.store import Store
from minicpm_runtime.worker.backends import choose_backend, encoder_hardware, fitting_window
from minicpm_runtime.worker.job import Job
from minicpm_runtime.worker.model import LocalModel


def probe(supervisor: SupervisorChannel, spec: ProbeSpec) -> None:
    supervisor.listen()
    if spec.placement and spec.placement.role == "detector":
        with spec.placement.explaining_failure():
            supervisor.send(Ready(adapter=encoder_hardware(spec.options).adapter.info))
        return
    backend = choose_backend(WorkerSpec(spec.placement or Placement(""), spec.options))
    backend.self_test()
    window = None
    if spec.placement:
        window = fitting_window(backend, spec.placement.model)
        if spec.known_answers:
            model = backend.load(Store().verify(spec.placement.model), lambda *_: None)
            for answer in spec.known_answers:
                check_answer(model, answer)
    supervisor.send(Ready(adapter=backend.adapter, context_window=window))


def check_answer(model: LocalModel, answer: KnownAnswer) -> None:
    """Checks a prompt's tokens and its greedy continuation against known ones."""
    prompt = model.chat.template.encode(model.chat.template.mark(answer.prompt))
    if answer.prompt_ids and prompt != answer.prompt_ids:
        raise MiniCPMError(f"{answer.prompt!r} became the tokens {prompt}, not {answer.prompt_ids}. Report this bug.")
    if answer.greedy_ids:
        reply = TokenCollector()
        model.engine.submit(Job(prompt, reply, max_tokens=len(answer.greedy_ids)))
        while model.engine.busy:
            model.engine.step()
        if reply != answer.greedy_ids:
            raise DeviceError(
                f"{answer.prompt!r} was continued with {reply}, not {answer.greedy_ids}. "
                "Update the GPU's driver, or pick another with --adapter."
            )


class TokenCollector(list[int]):
    """An engine listener that collects the sampled tokens."""

    def on_token(self, token: int, logprobs: object) -> None:
        self.append(token)

    def on_start(self, cached_tokens: int) -> None: ...

    def on_prefill(self, done: int, total: int) -> None: ...

    def on_end(self, ending: str) -> None: ...

    def on_error(self, error: MiniCPMError) -> None:
        raise error


if __name__ == "__main__":
    SupervisorChannel().run("probe", ProbeSpec, probe)
