"""Whole transformers models. They need transformers and fla-core, which the `test` extra does not install."""

import json
import os
import sys

import pytest

from tests.support.project import REPOSITORY

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _libraries(monkeypatch):
    pytest.importorskip("transformers")
    pytest.importorskip("fla")
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


def results(done):
    return [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("result ")]


def variants(path):
    lines = (json.loads(text) for text in path.read_text().splitlines())
    return {json.dumps([line[key] for key in ("kernel", "signature", "config")]) for line in lines if "config" in line}


def test_forked_and_spawned_workers_give_the_jits_bits_with_no_compiler_and_no_timing(project):
    program = ["--", sys.executable, "-m", "tests.support.model_workers"]
    recorded = project.run("record", "--to", "real", *program, "spawn", env={"TRITON_CACHE_DIR": "jit"})
    ((bits, timed, *_),) = results(recorded)
    assert int(timed) > 0
    project.manifest("- {name: real, recording: real, generalize: false}", targets="sm_90")
    project.build()

    env = {"TRITON_CACHE_DIR": "unused", "CC": "/nowhere/cc"}
    served = results(project.run("run", "demo", "--exact", "--no-autotune", *program, "fork", "spawn", env=env))
    assert [(digest, timed, missed) for digest, timed, _, missed in served] == [(bits, "0", "0")] * 2
    assert all(int(hits) > 0 for _, _, hits, _ in served) and not (project.folder / "unused").exists()


@pytest.mark.parametrize("model", ["llama", "qwen3-next"])
def test_a_virtual_recording_holds_every_variant_of_a_real_one(project, model):
    program = ["--", sys.executable, "-m", "benchmarks.generate", model, "small", "cuda"]
    project.run("record", "--to", "virtual", "--target", "sm_90", *program, env={"CUDA_VISIBLE_DEVICES": ""})
    project.run("record", "--to", "real", *program, env={"TRITON_CACHE_DIR": "jit"})
    assert set() < variants(project.folder / "real") <= variants(project.folder / "virtual")


def test_torch_compile_runs_with_inductors_own_workers_where_it_is_allowed(project, gpu_store):
    script = """
        import torch, build_farm
        from torch._inductor.async_compile import AsyncCompile
        from transformers import LlamaConfig, LlamaModel

        if __name__ == "__main__":
            config = LlamaConfig(hidden_size=1024, intermediate_size=512, num_hidden_layers=1, vocab_size=512)
            model, prompt = LlamaModel(config).cuda().eval(), torch.arange(16, device="cuda")[None]
            AsyncCompile.use_process_pool()
            AsyncCompile.wait_pool_ready()
            with torch.no_grad():
                torch.testing.assert_close(torch.compile(model)(prompt)[0], model(prompt)[0], atol=1e-3, rtol=1e-3)
            print("workers", AsyncCompile.use_process_pool(), build_farm.counts().misses)
    """
    command = ["run", "serving:gpu", "--store", gpu_store, "--allow", "torch._inductor", "--", sys.executable]
    env = {"TORCHINDUCTOR_CACHE_DIR": str(project.folder / "inductor")}
    assert project.run(*command, project.write("serve.py", script), env=env).stdout == "workers True 0\n"
