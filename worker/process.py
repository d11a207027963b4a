"""The worker process, which serves one model on two ZeroMQ sockets: one to generate and one to count tokens."""

from __future__ import annotations

import gc
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
import zmq

from minicpm_runtime.core.conversation import Request
from minicpm_runtime.core.engine_options import MemoryStats
from minicpm_runtime.core.errors import InvalidRequestError, as_user_error
from minicpm_runtime.core.events import Failed
from minicpm_runtime.core.logs import log
from minicpm_runtime.core.specs import WorkerSpec
from minicpm_runtime.core.supervisor_channel import SupervisorChannel
from minicpm_runtime.core.wire import (
    FINAL_OUTPUTS,
    HEARTBEAT_SECONDS,
    Address,
    Cancel,
    Heartbeat,
    Loading,
    Ready,
    StepOutputs,
    Submit,
    TokenCount,
    Tokenize,
    WorkerCommand,
    WorkerOutput,
)
from minicpm_runtime.store.progress import Progress
from minicpm_runtime.worker.backends import load_model, load_placed_encoder
from minicpm_runtime.worker.linux import limit_spare_memory, release_freed_memory

if TYPE_CHECKING:
    from minicpm_runtime.worker.model import LocalModel

# Plain integers: arithmetic on pyzmq's enums costs more than the calls that they are passed to.
EVENTS, POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
BODY_FLAGS, IDENTITY_FLAGS = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
RETRY_MS = 20  # between attempts to send to a gateway that is not reading

decode_command = msgspec.json.Decoder(WorkerCommand).decode
decode_request = msgspec.json.Decoder(Request).decode
encode_outputs = msgspec.msgpack.Encoder().encode


class ServedModel(Protocol):
    """A language model or an encoder, which works on many requests a step at a time."""

    @property
    def busy(self) -> bool: ...

    def submit(self, request_id: int, request: Any) -> None: ...

    def cancel(self, request_id: int) -> None: ...

    def step(self) -> Sequence[tuple[int, WorkerOutput]]: ...


class EngineLoop:
    """Passes the gateway's commands to the model, steps the model, and sends each step's events as one message."""

    def __init__(self, model: ServedModel, socket: zmq.Socket[bytes], request_type: type[Any] = Request) -> None:
        self._model = model
        self._decode_request = msgspec.json.Decoder(request_type).decode
        self._socket = socket
        self._gateway = b""  # the ZeroMQ identity of the gateway that sent the last command
        self._active_ids: set[int] = set()
        self._unsent: StepOutputs = []

    def step(self) -> bool:
        """Runs one pass of the loop. Returns False if the worker was idle for a whole heartbeat interval."""
        if self._unsent:
            self._socket.poll(RETRY_MS)
        elif not self._model.busy and not self._socket.poll(int(HEARTBEAT_SECONDS * 1000)):
            return False
        for gateway, command in self._commands():
            self._handle(gateway, command)
        # While the gateway is not reading, generation pauses: nothing is lost and nothing piles up.
        if self._model.busy and not self._unsent:
            self._unsent = [output for output in self._model.step() if output[0] in self._active_ids]
        if self._unsent:
            self._send()
        return True

    def _commands(self) -> Iterator[tuple[bytes, WorkerCommand]]:
        while self._socket.get(EVENTS) & POLLIN:  # type: ignore[operator]
            yield self._socket.recv(), decode_command(self._socket.recv())

    def _handle(self, gateway: bytes, command: WorkerCommand) -> None:
        if gateway != self._gateway:  # the gateway has restarted
            self._cancel_all()
            self._gateway = gateway
        if isinstance(command, Cancel):
            self._active_ids.discard(command.request_id)
            self._model.cancel(command.request_id)
            return
        try:
            self._model.submit(command.request_id, self._decode_request(command.request))
            self._active_ids.add(command.request_id)
        except Exception as error:
            self._unsent.append((command.request_id, _failed_event(error)))

    def _send(self) -> None:
        """Sends the unsent events, or keeps them for the next pass if the gateway's queue is full."""
        try:
            self._socket.send(self._gateway, IDENTITY_FLAGS)
        except zmq.Again:
            return
        except zmq.ZMQError:
            self._cancel_all()
            return
        self._socket.send(encode_outputs(self._unsent), BODY_FLAGS)
        for request_id, event in self._unsent:
            if isinstance(event, FINAL_OUTPUTS):
                self._active_ids.discard(request_id)
        self._unsent = []

    def _cancel_all(self) -> None:
        """Cancels every request, because the gateway that sent them is gone."""
        for request_id in self._active_ids:
            self._model.cancel(request_id)
        self._active_ids.clear()
        self._unsent = []


def serve_token_counts(model: LocalModel, socket: zmq.Socket[bytes]) -> None:
    """Answers token counts for ever, on a thread of its own."""
    while True:
        gateway, command = socket.recv(), decode_command(socket.recv())
        if not isinstance(command, Submit):
            continue
        reply: WorkerOutput
        try:
            request = decode_request(command.request)
            is_count = not isinstance(command, Tokenize)
            reply = TokenCount(model.count_tokens(request)) if is_count else model.tokenize(request)
        except Exception as error:
            reply = _failed_event(error)
        socket.send_multipart([gateway, msgspec.msgpack.encode([(command.request_id, reply)])])


def _failed_event(error: Exception) -> Failed:
    """Turns an error in one request into the event that ends that request alone."""
    if isinstance(error, msgspec.ValidationError):
        error = InvalidRequestError(str(error))
    return Failed.from_error(as_user_error(error))


def bind(folder: Path) -> tuple[zmq.Socket[bytes], zmq.Socket[bytes], Address]:
    """Binds IPC sockets in the owner-only folder, or CURVE-secured loopback TCP where IPC is not possible."""
    use_ipc = zmq.has("ipc") and len(bytes(folder / "generate")) < zmq.IPC_PATH_MAX_LEN
    public_key, secret_key = (None, None) if use_ipc else zmq.curve_keypair()

    def listen(name: str) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        if secret_key:
            socket.set(zmq.CURVE_SECRETKEY, secret_key)
            socket.set(zmq.CURVE_SERVER, 1)
        socket.bind(f"ipc://{folder / name}" if use_ipc else "tcp://127.0.0.1:*")
        return socket

    generate, count = listen("generate"), listen("count")
    generate.set(zmq.ROUTER_MANDATORY, 1)  # report a slow or absent gateway instead of dropping its events
    address = Address(generate.get_string(zmq.LAST_ENDPOINT), count.get_string(zmq.LAST_ENDPOINT), public_key)
    return generate, count, address


def progress_reporter(supervisor: SupervisorChannel) -> Progress:
    """Returns a callback that reports loading progress to the supervisor, at a limited rate."""
    next_report = 0.0

    def report(stage: str, done: int, total: int) -> None:
        nonlocal next_report
        if not next_report or done == total > 0:
            log.debug(f"{stage} {'done' if done == total else 'begun'}")
        if (now := time.monotonic()) >= next_report:
            supervisor.send(Loading(stage, 100 * done // total if total else 0))
            next_report = now + HEARTBEAT_SECONDS / 10

    return report


def serve(supervisor: SupervisorChannel, spec: WorkerSpec) -> None:
    """Loads the model, tells the supervisor its address, and runs the engine loop until the process ends."""
    supervisor.on_exit = lambda: shutil.rmtree(spec.socket_folder, ignore_errors=True)
    supervisor.listen()
    log.debug("started")
    limit_spare_memory()
    gc.disable()  # loading makes a million objects and no cycles, and collections would walk them over and over
    (_serve_encoder if spec.placement.role in ("detector", "embedding") else _serve_language_model)(supervisor, spec)


def _serve_language_model(supervisor: SupervisorChannel, spec: WorkerSpec) -> None:
    model = load_model(spec, progress_reporter(supervisor))
    engine = model.engine
    generate, count, address = bind(Path(spec.socket_folder))
    threading.Thread(target=serve_token_counts, args=(model, count), name="counts", daemon=True).start()
    ready = Ready(address, engine.adapter, engine.context_window, engine.memory())
    supervisor.send(msgspec.structs.replace(ready, capabilities=model.capabilities, digest=model.digest))
    _run_for_ever(supervisor, EngineLoop(model, generate), engine.memory, model.warm_up)


def _serve_encoder(supervisor: SupervisorChannel, spec: WorkerSpec) -> None:
    encoder = load_placed_encoder(spec, progress_reporter(supervisor))
    rate = encoder.warm_up()
    generate, _count, address = bind(Path(spec.socket_folder))
    supervisor.send(Ready(address, encoder.adapter, encoder.context_window, encoder.memory(), rate))
    _run_for_ever(supervisor, EngineLoop(encoder, generate, encoder.request_type), encoder.memory)


def _run_for_ever(
    supervisor: SupervisorChannel,
    engine_loop: EngineLoop,
    memory: Callable[[], MemoryStats | None],
    when_idle: Callable[[], None] = lambda: None,
) -> None:
    log.debug("ready")
    gc.freeze()  # otherwise a full collection would walk the whole vocabulary between two tokens
    gc.enable()
    next_heartbeat, busy = 0.0, True
    while True:
        was_busy, busy = busy, engine_loop.step()
        if was_busy and not busy:  # it has just become idle
            supervisor.send(Heartbeat(memory()))
            when_idle()
            release_freed_memory()
        # The heartbeat comes from the thread that owns the device, so that a stuck driver shows as silence.
        if (now := time.monotonic()) >= next_heartbeat:
            supervisor.send(Heartbeat(memory()))
            next_heartbeat = now + HEARTBEAT_SECONDS / 2


if __name__ == "__main__":
    SupervisorChannel().run("worker", WorkerSpec, serve)
