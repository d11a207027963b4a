"""Both ends of the ZeroMQ link in one process, with the worker's loop turned by hand."""

import asyncio
import tempfile
import threading
from pathlib import Path

import msgspec
import pytest
import zmq

from minicpm_runtime.core.conversation import Message, Request, Text
from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.core.events import Failed, Finished
from minicpm_runtime.core.wire import ProcessStatus, StepOutputs, Submit
from minicpm_runtime.gateway.workers import WorkerTarget
from minicpm_runtime.worker.process import EngineLoop, bind, serve_token_counts
from support.scripted_engine import scripted_model

READY = ProcessStatus("text", "tiny", "ready")


def request(text="Hi", **fields):
    return Request("tiny", [Message("user", [Text(text)])], **{"thinking": False, "loop_guard": False} | fields)


class Worker:
    def __init__(self, folder, reply):
        self.model = scripted_model(reply, window=100_000)
        self.socket, self.counts, self.address = bind(folder)
        self.engine_loop = EngineLoop(self.model, self.socket)

    def target(self):
        target = WorkerTarget(ProcessStatus("text", "tiny"))
        target.update(READY, self.address)
        return target

    async def turn_until(self, condition):
        async with asyncio.timeout(60):
            await asyncio.sleep(0)
            while not condition():
                if self.model.busy or self.socket.poll(1):
                    self.engine_loop.step()
                await asyncio.sleep(0)

    async def answer(self, target, asked):
        reading = asyncio.ensure_future(events_of(target, asked))
        await self.turn_until(reading.done)
        return reading.result()

    def bare_caller(self):
        caller = zmq.Context.instance().socket(zmq.DEALER)
        caller.linger, caller.rcvhwm = 0, 1
        caller.connect(self.address.generate)
        caller.send(msgspec.json.encode(Submit(1, msgspec.Raw(msgspec.json.encode(request())))))
        return caller


async def events_of(target, asked):
    return [event async for batch in target.generate(asked) for event in batch]


@pytest.fixture
def make_worker():
    with tempfile.TemporaryDirectory() as folder:
        yield lambda length=5, under="", reply=None: Worker(Path(folder, under), reply or (lambda _: [120] * length))


async def test_over_tcp_only_a_holder_of_the_key_is_heard(make_worker):
    worker = make_worker(under="too long for a socket " * 10)
    assert worker.address.generate.startswith("tcp://127.0.0.1:")
    with worker.bare_caller():
        assert not worker.socket.poll(200)
    assert (await worker.answer(worker.target(), request()))[-1].reason == "stop"
    assert len(worker.model.engine.jobs) == 1


def test_a_gateway_that_stops_reading_pauses_the_work_and_loses_nothing(make_worker):
    worker = make_worker(6000)
    with worker.bare_caller() as caller:
        steps = None
        while steps != (steps := len(worker.model.engine.choices)):
            for _ in range(5):
                worker.engine_loop.step()
        assert 0 < steps < 6000
        events = []
        while not (events and isinstance(events[-1], Finished)):
            if worker.model.busy or not caller.poll(100):
                worker.engine_loop.step()
            while caller.poll(0):
                events += [event for _, event in msgspec.msgpack.decode(caller.recv(), type=StepOutputs)]
    assert sum(len(getattr(event, "text", "")) for event in events) == 6000


async def test_the_work_of_a_gateway_that_is_gone_is_dropped(make_worker):
    worker = make_worker(50_000)
    with worker.bare_caller():
        await worker.turn_until(lambda: worker.model.busy)
    await worker.turn_until(lambda: not worker.model.busy)
    assert len(worker.model.engine.choices) < 50_000


async def test_closing_the_events_cancels_the_job(make_worker):
    worker = make_worker(50_000)
    batches = worker.target().generate(request())
    first = asyncio.ensure_future(anext(batches))
    await worker.turn_until(first.done)
    await batches.aclose()
    await worker.turn_until(lambda: not worker.model.busy)
    assert len(worker.model.engine.choices) < 50_000


async def test_a_request_that_breaks_the_worker_fails_alone_and_is_not_logged(make_worker, capsys):
    worker = make_worker(reply=lambda prompt: {}[prompt] if "CANARY" in prompt else "Fine")
    target = worker.target()
    [broken] = await worker.answer(target, request("CANARY-P"))
    [mistyped] = await worker.answer(target, request(max_tokens="many"))
    assert (broken.status, mistyped.status) == (500, 400)
    assert "CANARY-P" not in broken.message + "".join(capsys.readouterr())
    assert (await worker.answer(target, request()))[-1].reason == "stop"


async def test_counts_are_answered_while_the_model_stands_still(make_worker):
    worker = make_worker()
    threading.Thread(target=serve_token_counts, args=(worker.model, worker.counts), daemon=True).start()
    target = worker.target()
    count = await target.count_tokens(request())
    assert count == (await worker.answer(target, request()))[-1].usage.prompt_tokens
    with pytest.raises(MiniCPMError, match="max_tokens") as refusal:
        await target.count_tokens(request(max_tokens="many"))
    assert refusal.value.status == 400


async def test_a_request_waits_for_a_restart_but_not_for_a_crash_loop(make_worker):
    worker, target = make_worker(), WorkerTarget(ProcessStatus("text", "tiny"))
    target.update(ProcessStatus("text", "tiny", "crash_loop", last_error="no driver"), None)
    assert await events_of(target, request()) == [
        Failed(503, "unavailable", "the worker for tiny keeps failing: no driver")
    ]
    target.update(ProcessStatus("text", "tiny", "restarting"), None)
    asyncio.get_running_loop().call_later(0.01, target.update, READY, worker.address)
    assert (await worker.answer(target, request()))[-1].reason == "stop"
