"""Every portable kernel, through both WGSL compilers and into the shading languages of Metal and DX12.

The kernels for matrix cores use an extension that only Tint knows, and test_matrix_cores.py runs them.
"""

import json
import shutil
import subprocess
from dataclasses import replace
from importlib.resources import files

import pytest

from minicpm_runtime.core.engine_options import EngineOptions
from minicpm_runtime.formats.gguf_file import GgufFile
from minicpm_runtime.worker.encoders.loader import load_encoder
from minicpm_runtime.worker.gpu import device
from minicpm_runtime.worker.gpu.device import Limits
from minicpm_runtime.worker.gpu.hardware import Hardware
from minicpm_runtime.worker.gpu.tuner import Tuner
from minicpm_runtime.worker.gpu.tuning import Tuning
from minicpm_runtime.worker.gpu.vision_graph import VisionBatch
from minicpm_runtime.worker.gpu.vision_tower import VisionTower
from standin.projector import write_random_projector
from support.encoders import tiny_detector, tiny_embedder
from support.engines import loaded
from support.hybrids import tiny_hybrid
from support.sight import TINY_PROJECTOR
from support.standins import tiny_model

STEPS = [(1, 1, 100), (1, 1, 2000), (8, 1, 100), (1, 128, 100)]  # sequences, tokens and position
TRANSLATE = """
import { readFileSync } from "node:fs";
import { translate } from "naga-wasm";

for (const [name, source] of JSON.parse(readFileSync(0))) {
  console.log(name, ...["msl", "hlsl"].map((to) => translate({ from: "wgsl", to, source }).includes("main")));
}
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """The name and WGSL of each kernel, once wgpu has compiled it with naga."""
    folder, compiled, render = tmp_path_factory.mktemp("kernels"), {}, device.render

    def recording(name, parameters):
        source = render(name, parameters)
        compiled[source.code] = name
        return source

    types = ["F16", "Q8_0", "Q5_K", "F32", "Q6_K", "Q4_K"]
    write_random_projector(folder / "mmproj.gguf", TINY_PROJECTOR)
    device.shared_device.cache_clear()  # or kernels that earlier tests compiled would be missed
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "render", recording)
        for path in tiny_model(folder / "a.gguf", types, head_size=64), tiny_hybrid(folder / "b.gguf", "Q8_0"):
            with loaded(path, tuning=Tuning(), limits=Limits(), webgpu="wgpu") as engine:
                for step in STEPS:
                    engine.runner.compile(Tuner(engine.runner, 1).probe(*step))
                memory = engine.runner.workspace.memory
                tower = VisionTower(memory, Tuning(), GgufFile.open(folder / "mmproj.gguf"), lambda _: None)
                tower._work(VisionBatch(1, 1024, 1024), 16)
        options = EngineOptions(checked_shaders=True, webgpu="wgpu")
        hardware = replace(Hardware.detect(options), tuning=Tuning(), limits=Limits())
        for path in tiny_embedder(folder / "c.gguf"), tiny_detector(folder / "d.gguf"):
            load_encoder(path, options, hardware=hardware)
    return [(name, code) for code, name in compiled.items()]


def test_no_kernel_is_left_out(kernels):
    texts = {file.name: file.read_text() for file in files("minicpm_runtime.wgsl").iterdir() if ".wgsl" in file.name}
    portable = {name for name, text in texts.items() if "@compute" in text and "mma_common.wgsl" not in text}
    assert {f"{name}.wgsl" for name, _ in kernels} == portable


def test_tint_compiles_them(kernels):
    dawn = pytest.importorskip("minicpm_runtime.worker.gpu.webgpu.dawn").Dawn()
    [null] = [adapter for adapter in dawn.adapters() if adapter.info["backend_type"] == "Null"]
    tint = dawn.request_device(null, [], Limits().required(), bounds_checks=True)
    for _, code in kernels:
        tint.create_compute_pipeline(layout="auto", compute={"module": tint.create_shader_module(code=code)})
    with pytest.raises(dawn.error):
        tint.create_shader_module(code=kernels[0][1] + "fn")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
def test_they_translate_to_msl_and_hlsl(kernels, tmp_path):
    subprocess.run(["npm", "install", "--silent", "--prefix", tmp_path, "naga-wasm@30.1.0"], check=True)
    node = ["node", "--input-type=module", "--eval", TRANSLATE]
    result = subprocess.run(node, input=json.dumps(kernels), cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.splitlines() == [f"{name} true true" for name, _ in kernels], result.stderr
