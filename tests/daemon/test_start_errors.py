import json
import socket
import subprocess
import sys

import pytest

from minicpm_runtime.core.errors import MiniCPMError
from minicpm_runtime.manifests import DAEMON_DEFAULT, MODELS
from minicpm_runtime.runtime.commands.daemon import parse_duration
from support.daemon import Installation
from support.hub import running_hub


def refusal(result):
    """The one line that a failed command ends with."""
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.count("error: ") == 1
    assert result.stderr.splitlines()[-1].startswith("error: ")
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--model", "tinny"], "Did you mean tiny?"),
        (["--config", "absent.toml"], "absent.toml: cannot read"),
        (["--model", "tiny", "--tls-cert", "a.pem"], "--tls-key"),
        (["--model", "tiny", "--adapter", "no such card"], "no such card"),
    ],
)
def test_a_bad_start_gets_one_clear_line(installation, flags, advice):
    assert advice in refusal(installation.run("start", "--port", 0, *flags))


def test_a_busy_port_is_refused_before_any_download(installation):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is in use" in refusal(
            installation.run("start", "-p", port, HF_HUB_OFFLINE="1")
        )


@pytest.mark.skipif(sys.platform != "linux", reason="hides the Vulkan drivers")
def test_a_missing_adapter_is_refused_before_any_download(installation):
    hidden = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES"], "absent.json")
    assert "mesa-vulkan-drivers" in refusal(installation.run("start", "-p", 0, HF_HUB_OFFLINE="1", **hidden))


def test_a_model_that_will_not_fit_is_refused_from_its_header(installation):
    pin = MODELS[DAEMON_DEFAULT].files[0]
    with running_hub(files={pin.name: installation.model_path.read_bytes()}) as hub:
        result = installation.run("start", "-p", 0, "--gpu-memory-mb", 1, HF_ENDPOINT=hub.url)
    assert "MB of GPU memory" in refusal(result)
    assert "downloading" not in result.stderr


def test_a_checkpoint_that_will_not_fit_is_refused_from_its_settings(installation):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "num_attention_heads": 32}
    settings = json.dumps({"model_type": "llama", "vocab_size": 49152, "tie_word_embeddings": True, **sizes})
    size = next(pin.size for pin in MODELS["smollm2-1.7b"].files if pin.name == "config.json")
    with running_hub(files={"config.json": settings.ljust(size).encode()}) as hub:
        result = installation.run("start", "--model=smollm2-1.7b", "-p0", "--gpu-memory-mb=3000", HF_ENDPOINT=hub.url)
    assert "smollm2-1.7b needs 3," in refusal(result)
    assert not any(path.endswith(".safetensors") for path, _ in hub.requests)


def test_a_refused_download_gives_the_command_that_works(installation):
    with running_hub(status=403) as hub:
        result = installation.run("start", "-p", 0, HF_ENDPOINT=hub.url)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert "scripts/start --model smollm2-135m" in result.stderr


def test_a_changed_file_fails_the_dry_run_and_the_start(tmp_path):
    installation = Installation(tmp_path).with_model()
    assert installation.run("start", "--model", "tiny", "--dry-run").stdout.endswith(
        "server OK: minicpm, minicpm-v-4.6, tiny\n"
    )
    installation.model_path.write_bytes(installation.model_path.read_bytes()[:-100])
    for flag in ("--dry-run", "--port=0"):
        assert str(installation.model_path) in refusal(installation.run("start", "--model", "tiny", flag))


def test_help_and_version_import_nothing_heavy(installation):
    assert installation.run("-V").stdout.startswith("minicpm-runtime 0.")
    code = "import sys, minicpm_runtime.runtime.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"aiohttp", "huggingface_hub", "numpy", "wgpu", "zmq"} & set(modules)


def test_durations():
    readings = {"30": 30, "30s": 30, "500ms": 0.5, "1m 30s": 90, "1m30s": 90, " 1.5 h ": 5400}
    assert {text: parse_duration("--flag", text) for text in readings} == readings
    for text in ("", "soon", "-1", "1 2", "3d", "nan"):
        with pytest.raises(MiniCPMError, match="--flag"):
            parse_duration("--flag", text)
