import plistlib
import shlex
import shutil
import socket
import stat
import subprocess
import sys

import pytest

from minicpm_runtime.runtime.service import Launchd
from support.daemon import Installation

CONFIG = """
[llm_clients.cloud]
format = "openai_chat"
base_url = "http://127.0.0.1:9/v1"
api_key_env = "CLOUD_KEY"
[routes.only]
id = "quiet"
type = "noop"
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="systemd")


@pytest.fixture
def account(tmp_path):
    """A user's folders, and a systemctl that only writes down what it is asked."""
    folder = tmp_path / "100% $odd"
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/systemctl").write_text('#!/bin/sh\necho "$@" >> "$0.calls"\n')
    (folder / "bin/systemctl").chmod(0o755)
    (folder / "routes.toml").write_text(CONFIG)
    return Installation(folder, PATH=str(folder / "bin"), XDG_CONFIG_HOME=str(folder))


@on_linux
def test_an_installed_unit_starts_with_its_keys_and_speaks_to_systemd(account, tmp_path_factory):
    installed = account.run("service", "install", "--config", "routes.toml", "--port", 0, CLOUD_KEY="CANARY-K")
    assert installed.returncode == 0, installed.stderr
    unit = account.folder / "systemd/user/minicpm-runtime.service"
    assert "CANARY-K" not in unit.read_text()
    assert stat.S_IMODE((account.home / "service-environment.json").stat().st_mode) == 0o600

    [line] = [line for line in unit.read_text().splitlines() if line.startswith("ExecStart=")]
    command = shlex.split(line.removeprefix("ExecStart=").replace("%%", "%").replace("$$", "$"))
    address = str(tmp_path_factory.mktemp("n") / "n")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address)
        systemd.settimeout(60)
        env = {"MINICPM_RUNTIME_HOME": str(account.home), "NOTIFY_SOCKET": address, "WATCHDOG_USEC": "200000"}
        with subprocess.Popen(command, env=env) as service:
            try:
                assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
            finally:
                service.terminate()
            assert b"STOPPING=1" in iter(lambda: systemd.recv(99), None)
    assert service.returncode == 0

    assert account.run("service", "uninstall").returncode == 0
    assert not unit.exists()
    assert not (account.home / "service-environment.json").exists()
    calls = (account.folder / "bin/systemctl.calls").read_text().replace(" minicpm-runtime.service", "").splitlines()
    assert calls == ["--user enable", "--user --no-block restart", "--user disable --now"]


@on_linux
def test_flags_that_would_not_start_install_nothing(account):
    refused = account.run("service", "install", "--config", "routes.toml")
    assert refused.returncode == 1
    assert "CLOUD_KEY is unset" in refused.stderr
    assert not (account.folder / "systemd").exists()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_unit(account, tmp_path):
    unit = tmp_path / "minicpm-runtime.service"
    unit.write_text(account.run("service", "print", "--routing-log-file", 'a "b"\n%z $c;').stdout)
    verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert verdict.returncode == 0, verdict.stderr
    assert unit.name not in verdict.stderr


def test_the_launchd_agent_is_a_plist_that_holds_the_command():
    command = ["/a b/python", "start", "--model", "<&>"]
    agent = plistlib.loads(Launchd().definition(command).encode())
    assert (agent["Label"], agent["ProgramArguments"], agent["RunAtLoad"]) == ("minicpm-runtime", command, True)
