"""Installs the daemon as a systemd user unit or a launchd agent."""

import json
import os
import plistlib
import shutil
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from importlib import resources
from pathlib import Path
from typing import Literal

import msgspec
import platformdirs

from minicpm_runtime.core.errors import ConfigError, MiniCPMError
from minicpm_runtime.core.home import HOME_VARIABLE, KEY_VARIABLE, home, write_atomically
from minicpm_runtime.core.specs import BACKEND_VARIABLE

NAME = "minicpm-runtime"
START_COMMAND = [sys.executable, "-P", "-m", "minicpm_runtime.runtime.cli", "start"]
# A service inherits nothing from the shell. These variables are saved for it, with the keys that the config names.
SAVED_VARIABLES = (
    *(KEY_VARIABLE, BACKEND_VARIABLE, "MINICPM_RUNTIME_LOG", "PATH", "VK_DRIVER_FILES", "VK_ICD_FILENAMES"),
    *("HF_TOKEN", "HF_HOME", "HF_ENDPOINT", "HF_HUB_OFFLINE", "SSL_CERT_FILE", "SSL_CERT_DIR"),
    *(name for kind in ("http", "https", "all", "no") for name in (f"{kind}_proxy", f"{kind.upper()}_PROXY")),
)
EXIT_SECONDS = 100  # a little over the agent's ExitTimeOut


class Environment(msgspec.Struct):
    version: Literal[1]
    variables: dict[str, str]


def environment_file() -> Path:
    return home() / "service-environment.json"


def save_environment(config: Path | None) -> None:
    """Saves the service's variables in an owner-only file. The unit would show them to any of the user's processes."""
    from minicpm_runtime.gateway.config.file import load_config  # slow to import, and a service starts without it

    keys = [client.api_key_env for client in load_config(config).clients.values() if client.api_key_env]
    variables = {name: os.environ[name] for name in (*SAVED_VARIABLES, *keys) if name in os.environ}
    write_atomically(environment_file(), msgspec.json.encode(Environment(1, variables)))


def restore_environment(path: Path) -> None:
    try:
        os.environ.update(msgspec.json.decode(path.read_bytes(), type=Environment).variables)
    except (OSError, ValueError):
        raise ConfigError(f"cannot read {path}; run `minicpm-runtime service install` again") from None


class ServiceManager(ABC):
    """The system's service manager: systemd or launchd."""

    program: str
    path: Path
    advice: str

    @abstractmethod
    def definition(self, command: list[str]) -> str: ...

    @abstractmethod
    def activate(self) -> None: ...

    @abstractmethod
    def deactivate(self) -> None: ...

    def install(self, flags: list[str], config: Path | None) -> None:
        if not shutil.which(self.program):
            raise MiniCPMError(f"this system has no {self.program}; run `minicpm-runtime start` by other means")
        definition = self.definition(service_command(flags))
        check = subprocess.run([*START_COMMAND, "--dry-run", *flags], capture_output=True, text=True)
        if check.returncode:
            raise ConfigError(f"nothing was installed, since `start` refuses these flags:\n{check.stderr.strip()}")
        save_environment(config)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(definition, "utf-8")
        self.activate()

    def uninstall(self) -> None:
        self.deactivate()
        self.path.unlink()
        environment_file().unlink(missing_ok=True)

    def _control(self, *arguments: str, check: bool = True) -> bool:
        result = subprocess.run([self.program, *arguments], capture_output=True, text=True)
        if check and result.returncode:
            raise MiniCPMError(f"`{self.program} {' '.join(arguments)}` failed: {result.stderr.strip()}")
        return not result.returncode


class Systemd(ServiceManager):
    program = "systemctl"
    advice = f"Follow it with `journalctl --user -fu {NAME}`. To keep it up when you log out: `loginctl enable-linger`."

    def __init__(self) -> None:
        self.path = platformdirs.user_config_path() / "systemd" / "user" / f"{NAME}.service"

    def definition(self, command: list[str]) -> str:
        def quote(word: str) -> str:
            return json.dumps(word, ensure_ascii=False).replace("%", "%%")

        folder = str(Path.cwd())
        if not folder.isprintable():
            raise ConfigError("a unit cannot name this working folder; run the command from another")
        program, *arguments = command
        return template("service").format(
            command=" ".join([quote(program), *(quote(word).replace("$", "$$") for word in arguments)]),
            folder=os.path.join(folder, "").replace("%", "%%"),  # noqa: PTH118 (a final slash keeps a trailing space)
            home=quote(f"{HOME_VARIABLE}={home()}"),
        )

    def activate(self) -> None:
        self._control("--user", "enable", self.path.name)  # which reloads the units too
        self._control("--user", "--no-block", "restart", self.path.name)

    def deactivate(self) -> None:
        self._control("--user", "disable", "--now", self.path.name, check=False)


class Launchd(ServiceManager):
    program = "launchctl"

    def __init__(self) -> None:
        self.path = Path.home() / "Library" / "LaunchAgents" / f"{NAME}.plist"
        self._log = home() / "service.log"
        self.advice = f"Its log is {self._log}."

    def definition(self, command: list[str]) -> str:
        agent = plistlib.loads(template("plist").encode()) | {
            "ProgramArguments": command,
            "WorkingDirectory": str(Path.cwd()),
            "EnvironmentVariables": {HOME_VARIABLE: str(home())},
            "StandardOutPath": str(self._log),
            "StandardErrorPath": str(self._log),
        }
        return plistlib.dumps(agent).decode()

    def activate(self) -> None:
        self.deactivate()
        self._control("bootstrap", f"gui/{os.getuid()}", str(self.path))

    def deactivate(self) -> None:
        """Stops the agent and waits for it to exit, since `bootstrap` fails while it still drains."""
        agent, deadline = f"gui/{os.getuid()}/{NAME}", time.monotonic() + EXIT_SECONDS
        self._control("bootout", agent, check=False)
        while self._control("print", agent, check=False) and time.monotonic() < deadline:
            time.sleep(0.2)


def service_manager() -> ServiceManager:
    return Launchd() if sys.platform == "darwin" else Systemd()


def service_command(flags: list[str]) -> list[str]:
    return [*START_COMMAND, "--environment-file", str(environment_file()), *flags]


def template(suffix: str) -> str:
    return resources.files("minicpm_runtime.deploy").joinpath(f"{NAME}.{suffix}").read_text("utf-8")
