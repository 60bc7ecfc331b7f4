"""Unmodified programs run on a release with no compiler, and give the JIT's results bit for bit."""

import os
import sys

import pytest

from tests.support.project import REPOSITORY

pytestmark = pytest.mark.gpu
SUPPORT = REPOSITORY / "tests/support"


@pytest.fixture
def env(project):
    path = [str(SUPPORT), str(REPOSITORY / "manifests/kernels"), os.environ.get("PYTHONPATH", "")]
    return {"PYTHONPATH": os.pathsep.join(path), "TRITON_CACHE_DIR": str(project.folder / "jit-cache")}


def serve(project, env, store, ref, *arguments, options=("--exact",)):
    bare = env | {"PATH": "", "CC": "/nowhere", "TRITON_CACHE_DIR": str(project.folder / "empty")}
    done = project.run("run", ref, "--store", store, *options, "--", sys.executable, *arguments, env=bare)
    assert not (project.folder / "empty").exists()
    return done.stdout


@pytest.mark.parametrize("program", ["zoo", "layers"])
def test_results_are_the_jits(torch, project, env, gpu_store, program):
    project.run("cuda", "jit.pt", program=[SUPPORT / f"{program}.py"], env=env)
    serve(project, env, gpu_store, "programs:gpu", SUPPORT / f"{program}.py", "cuda", "served.pt")
    jit, served = (torch.load(project.folder / name) for name in ("jit.pt", "served.pt"))
    assert len(jit) == (4 if program == "zoo" else 11)
    torch.testing.assert_close(served, jit, rtol=0, atol=0)


def test_autotuning_and_graph_capture_after_a_preload(project, env, gpu_store):
    script = """
        import torch, triton, build_farm, example_gemm
        x, w = torch.randn(2, 64, 256, device="cuda", dtype=torch.bfloat16)
        configs = [triton.Config({"BLOCK_M": m, "BLOCK_N": 64, "BLOCK_K": 64}) for m in (16, 32, 64)]
        tuned = triton.autotune(configs, ["M"])(example_gemm.gemm_kernel)
        out = x.new_zeros(2, 64, 64)
        grid = lambda meta: example_gemm.grid_for(meta["M"], 64, meta)
        build_farm.preload()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tuned[grid](x, w, out[0], 64, 64, 256)
        assert not out.any()
        graph.replay()
        tuned[grid](x, w, out[1], 64, 64, 256)
        torch.testing.assert_close(out, (x @ w.T).expand_as(out))
        print(sorted(config.kwargs["BLOCK_M"] for config in tuned.configs_timings), build_farm.counts().misses)
    """
    assert serve(project, env, gpu_store, "serving:gpu", project.write("s.py", script), options=()) == "[16, 64] 0\n"


def test_torch_compile_is_refused_unless_it_is_allowed(project, env, gpu_store):
    script = """
        import torch, build_farm, example_norm
        x = torch.randn(4, 1024, device="cuda", dtype=torch.bfloat16)
        example_norm.rms_norm(x, x[0])
        try:
            torch.testing.assert_close(torch.compile(lambda x: x.sin() + 1)(x.float()), x.float().sin() + 1)
        except Exception as error:
            print("refused" if isinstance(error, build_farm.CompileRefusedError) else error)
        print(build_farm.counts().hits)
    """
    command = ["--store", gpu_store, "--", sys.executable, project.write("s.py", script)]
    env |= {"TORCHINDUCTOR_CACHE_DIR": str(project.folder / "inductor")}
    assert project.start("run", "serving:gpu", *command, env=env).communicate()[0] == "refused\n1\n"
    assert project.run("run", "serving:gpu", "--allow", "torch._inductor", *command, env=env).stdout == "1\n"


def test_preflight(project, env, gpu_store):
    assert project.run("preflight", "programs:gpu", "--store", gpu_store, env=env).stdout.endswith("Ready.\n")


def test_traced_liger_ops_run_at_random_shapes_with_no_miss(project, env, gpu_store):
    script = """
        import random, torch, build_farm
        from liger_kernel import ops

        random.seed(0)
        for M in [1, 16, 2048, *(random.randint(1, 2048) for _ in range(197))]:
            H = random.choice([768, 1024, 4096])
            new = lambda *shape: torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)
            for out in (
                ops.LigerRMSNormFunction.apply(new(M, H), new(H), 1e-6),
                ops.LigerLayerNormFunction.apply(new(M, H), new(H), new(H), 1e-6),
                ops.LigerSiLUMulFunction.apply(new(M, H), new(M, H)),
                ops.LigerGELUMulFunction.apply(new(M, H), new(M, H)),
                ops.LigerSoftmaxFunction.apply(new(M, H)),
                ops.LigerCrossEntropyFunction.apply(new(M, H), torch.randint(H, (M,), device="cuda"), None)[0],
            ):
                assert out.isfinite().all()
                out.backward(torch.full_like(out, 0.5))  # For a gradient of 1, liger skips a kernel.
        print(build_farm.counts())
    """
    said = serve(project, env, gpu_store, "liger:gpu", project.write("s.py", script))
    assert said == "Counts(hits=2400, inexact_hits=0, misses=0, allowed=0)\n"


def test_each_launch_gets_the_numerics_of_the_settings_in_force(project, env):
    project.kernels("""
        @triton.jit
        def square(x, out):
            at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
            tl.store(out + at, tl.dot(tl.load(x + at), tl.load(x + at)))

        def host(x, precision):
            with triton.knobs.language.scope():
                triton.knobs.language.fp32_default = precision
                square[(1,)](x, out := x.new_empty(32, 32))
            return out

        def both(x):
            return host(x, "tf32"), host(x, "ieee")
    """)
    project.manifest('- {name: both, call: "ops:both", args: ["fp32[32, 32]"]}', targets="sm_90")
    project.build()
    script = """
        import torch, build_farm, ops
        x = torch.randn(32, 32, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
        print([bool((out - x.double() @ x.double()).abs().max() < 1e-4) for out in ops.both(x)])
        try:
            ops.host(x, "tf32x3")
        except build_farm.MissError as error:
            print("TRITON_F32_DEFAULT" in str(error))
    """
    assert serve(project, env, project.store, "demo", project.write("s.py", script)) == "[False, True]\nTrue\n"
