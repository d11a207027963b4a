"""The installed command, run as a user runs it, in a home folder of its own.

with Installation(tmp_path).with_model().start() as daemon:
    daemon.client.chat.completions.create(model="tiny", ...)
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import msgspec
import psutil

from support.standins import tiny_model

COMMAND = Path(sys.executable).with_name("minicpm-runtime")
HELLO = [{"role": "user", "content": "Hello"}]
PATIENCE_SECONDS = 120

# A shell that runs the tests in the background has them ignore Ctrl-C, and the daemon would inherit that. It is undone
# here rather than in the child, because Python code between fork and exec can deadlock in a process with threads.
signal.signal(signal.SIGINT, signal.default_int_handler)


def wait_for(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def with_faults(hub=None, **models):
    """The environment of a daemon that can lose its device, and that finds these files of the hub in its manifest."""
    env = {"PYTHONPATH": str(Path(__file__).parents[1] / "daemon" / "faults")}
    if hub:
        entries = {name: hub.entry(file) for name, file in models.items()}
        env |= {"HF_ENDPOINT": hub.url, "EXTRA_MODELS": msgspec.json.encode(entries).decode()}
    return env


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Installation:
    def __init__(self, folder, command=COMMAND, **env):
        self.folder = Path(folder)
        self.home = self.folder / "the home"
        self.command = command
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("MINICPM_")}
        defaults = {"MINICPM_RUNTIME_BACKEND": "webgpu", "MINICPM_RUNTIME_REDACTION_MODEL": "none"}
        self.env = inherited | defaults | {"MINICPM_RUNTIME_HOME": str(self.home)} | env

    def run(self, *arguments, **env):
        return subprocess.run(
            [self.command, *map(str, arguments)],
            env=self.env | env,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=5 * PATIENCE_SECONDS,
        )

    def with_model(self, name="tiny", path=None, **shape):
        """Approves the file at `path`, or a tiny stand-in."""
        self.model_path = path or tiny_model(self.folder / f"{name}.gguf", **shape)
        approval = self.run("approve", self.model_path, "--name", name)
        assert approval.returncode == 0, approval.stderr
        return self

    @contextmanager
    def start(self, *arguments, model="tiny", port=0, wait=True, **env):
        flags = ["--port", str(port), *(["--model", model] if model else []), *map(str, arguments)]
        daemon = Daemon(self, flags, self.env | env)
        try:
            if wait:
                daemon.wait_until_serving()
            yield daemon
        finally:
            daemon.close()


class Daemon:
    def __init__(self, installation, flags, env):
        self._installation = installation
        self._env = env
        self._files = Path(tempfile.mkdtemp(dir=installation.folder))
        with (self._files / "out").open("w") as out, (self._files / "log").open("w") as log:
            self.process = subprocess.Popen(
                [installation.command, "start", *flags],
                env=env,
                cwd=installation.folder,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self):
        return (self._files / "out").read_text()

    @property
    def log(self):
        return (self._files / "log").read_text()

    @property
    def key(self):
        return self._env.get("MINICPM_RUNTIME_API_KEY") or (self._installation.home / "key").read_text().strip()

    @cached_property
    def url(self):
        return self.record()["url"]

    @cached_property
    def client(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, timeout=PATIENCE_SECONDS)

    def wait_until_serving(self):
        wait_for(lambda: "Serving at" in self.output or self.process.poll() is not None)
        assert self.process.poll() is None, self.log

    def record(self):
        return json.loads((self._installation.home / "daemon.json").read_text())

    def worker(self):
        return self.record()["workers"][0]

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    @contextmanager
    def full_disk(self):
        """The processes that it starts meanwhile can write no file past 256 KiB."""
        supervisor = psutil.Process(self.process.pid)
        soft, hard = supervisor.rlimit(psutil.RLIMIT_FSIZE)
        supervisor.rlimit(psutil.RLIMIT_FSIZE, (256 << 10, hard))
        try:
            yield
        finally:
            supervisor.rlimit(psutil.RLIMIT_FSIZE, (soft, hard))

    def get(self, path):
        """The status and the JSON body."""
        request = urllib.request.Request(self.url + path, headers={"Authorization": f"Bearer {self.key}"})
        try:
            reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE_SECONDS)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            return reply.status, json.load(reply)

    def ask(self, tokens=4, model="tiny", messages=HELLO, **fields):
        """A reply of exactly this many tokens, whatever a stand-in would say."""
        extra = {"ignore_eos": True, "chat_template_kwargs": {"enable_thinking": False}}
        return self.client.chat.completions.create(
            model=model, messages=messages, max_tokens=tokens, extra_body=extra, **{"temperature": 1} | fields
        )

    def stream_under_way(self, tokens=4000):
        stream = self.ask(tokens, stream=True, stream_options={"include_usage": True})
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        return stream

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def close(self):
        if self.process.poll() is None:
            self.press_ctrl_c()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
            self.process.kill()
            self.process.wait()
