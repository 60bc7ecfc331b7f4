import json
import os
import shutil
import stat
import struct
import sys
import textwrap

import pytest

from tests.support.project import PRELUDE

pytestmark = pytest.mark.triton

LAUNCH = "import ops, fake\nops.scale[(1,)](fake.Tensor(), 17, BLOCK=64)\n"


def script(body):
    return PRELUDE + textwrap.dedent(body)


@pytest.mark.parametrize("order", ["import ops; {}", "{}; import ops"])
def test_one_call_serves_kernels_defined_before_or_after_it(library, hip, order):
    library.python(order.format('import build_farm; build_farm.activate("demo")') + "\n" + LAUNCH, env={"CC": "none"})
    assert hip.launches()[0]["digest"] == library.report["variants"][0]["digest"]


def test_rows_that_no_warm_up_saw_are_served_and_counted_as_inexact(library, hip):
    body = """
        for rows in (17, 1, 32, 17):
            ops.scale[(1,)](Tensor(), rows, BLOCK=64)
        attempt(ops.scale[(1,)], Tensor(), 2**31, BLOCK=64)
        print(build_farm.counts())
    """
    said = library.served(script(body)).stdout
    assert "hits=2, inexact_hits=2, misses=1" in said
    assert "`n` is i64:16, and was built as i32" in said
    assert [hip.slots(at)[1] for at in range(4)] == [struct.pack("<i", rows) for rows in (17, 1, 32, 17)]
    exact = library.served(script(body.replace("(17, 1, 32, 17)", "[17]").replace("2**31", "32")), "--exact").stdout
    assert "`n` is i32:16, and was built as i32" in exact
    assert "not under `--exact`" in exact and "--exact" not in said


def test_a_more_specialized_variant_never_serves(library, hip):
    body = """
        attempt(ops.scale[(1,)], Tensor(size=2**31), 17, BLOCK=64)
        attempt(ops.scale[(1,)], Tensor(address=4), 17, BLOCK=64)
        attempt(ops.scale[(1,)], Tensor(), 17, BLOCK=256)
        attempt(ops.scale[(1,)], Tensor(), 17, BLOCK=64.0)
        attempt(ops.scale[(1,)], Tensor(), 17, BLOCK=64, num_warps=8)
        ops.scale[(1,)](Tensor(size=2**31), 32, BLOCK=256, num_warps=4)
    """
    said = library.served(script(body)).stdout
    assert said.count("MissError ops:scale on gfx942 has no variant for this launch in `demo`") == 5
    for difference in ("`x` is *fp32:16:large", "`x` is *fp32:small", "`BLOCK` is 64.0", "`num_warps` is 8"):
        assert f"  differs  {difference}, and was built as " in said
    (launch,) = hip.launches()
    signatures = [v["signature"] for v in library.report["variants"] if v["digest"] == launch["digest"]]
    assert signatures == [{"x": "*fp32:16:large", "n": "i32:16"}]


def test_the_lines_in_a_miss_cover_it(library, hip):
    program = script("attempt(ops.scale[(1,)], Tensor('float16', 2), 1, BLOCK=32, num_warps=1, enable_fp_fusion=False)")
    said = library.served(program).stdout
    assert "  nearest  " in said
    lines = textwrap.dedent(said.partition("kernels:\n")[2])
    library.write("demo.yaml", (library.folder / "demo.yaml").read_text() + lines)
    assert library.build()["compiled"] == 1
    assert library.served(program, "--exact").stdout == ""
    assert len(hip.launches()) == 1


def test_a_kernel_with_another_signature_is_refused_as_stale(library, hip):
    library.edit("ops.py", "def scale(x, n,", "def scale(x, n, more,")
    said = library.served(script("attempt(ops.scale[(1,)], Tensor(), 17, 3, BLOCK=64)")).stdout
    assert said.startswith("StaleKernelError ops:scale")
    assert not hip.calls("load")


def test_a_constant_that_is_assigned_while_serving_makes_its_readers_stale(library, hip):
    body = """
        for ops.consts.GAIN in (2, 3, 2):
            attempt(ops.reads[(1,)], Tensor())
        triton.__version__ = "3.5.0"
        attempt(ops.scale[(1,)], Tensor(), 17, BLOCK=64)
    """
    stale, other_triton = library.served(script(body)).stdout.splitlines()
    assert stale.startswith("StaleKernelError ops:reads") and "this is 3.5.0" in other_triton
    assert len(hip.launches()) == 2


def test_every_way_into_a_compiler_is_closed_and_the_driver_still_answers(library):
    body = """
        from triton.backends.amd.driver import HIPUtils
        from triton.compiler import ASTSource
        attempt(ops.absent[(1,)], Tensor())
        attempt(ops.absent.warmup, Tensor(), grid=(1,))
        attempt(triton.compile, ASTSource(ops.absent, {"x": "*fp32"}))
        active = triton.runtime.driver.active
        attempt(active.utils.load_binary, "name", b"", 0, 0)
        print(active.get_current_target(), active.get_current_device(), active.get_current_stream(0))
        print(active.utils.get_device_properties(0)["multiprocessor_count"], active.get_device_capability())
        import os; os.environ["TRITON_CACHE_DIR"] = "elsewhere"
        attempt(HIPUtils)
    """
    lines = [line for line in library.served(script(body)).stdout.splitlines() if not line.startswith((" ", "To"))]
    assert [line.split()[0] for line in lines[:4]] == ["MissError"] * 2 + ["CompileRefusedError"] * 2
    assert lines[4:6] == ["GPUTarget(backend='hip', arch='gfx942', warp_size=64) 0 0", "256 (9, 4)"]
    assert lines[6].startswith("CompileRefusedError Triton's module `hip_utils` needs a C compiler")


def test_an_allowed_module_may_compile_and_no_other(library):
    library.kernels("@triton.jit\ndef late(x):\n    tl.store(x, 1)", "made/at_run_time.py")
    body = """
        from made.at_run_time import late
        late[(1,)](Tensor())
        triton.compile(triton.compiler.ASTSource(late, {"x": "*fp16"}))[(1, 1, 1)](Tensor())
        attempt(ops.absent[(1,)], Tensor())
        print(build_farm.counts())
    """
    program, env = library.write("serve.py", script(body)), {"TRITON_CACHE_DIR": str(library.folder / "cache")}
    said = library.run("run", "demo", "--allow", "made", "--", sys.executable, program, env=env).stdout
    assert said.startswith("MissError ops:absent") and "misses=1, allowed=2" in said


def test_children_inherit_the_release_wherever_the_ref_moves(library, hip):
    library.write("child.py", LAUNCH)
    program = """
        import multiprocessing, os, subprocess, sys, build_farm

        def child():
            import child

        if __name__ == "__main__":
            build_farm.activate("demo", store="artifacts")
            os.remove("artifacts/refs/demo/_")
            for method in ("fork", "spawn", "forkserver"):
                process = multiprocessing.get_context(method).Process(target=child)
                process.start()
                process.join()
            subprocess.run([sys.executable, os.path.abspath("child.py")], cwd="/", check=True)
            os.execv(sys.executable, [sys.executable, "child.py"])
    """
    library.python(program, env={"CC": "none"})
    assert len(hip.launches()) == 5


def test_the_environment_alone_switches_it_on_and_a_bad_one_is_loud(library, hip):
    env = {"BUILD_FARM_RELEASE": "demo", "BUILD_FARM_STORE": str(library.store), "CC": "none"}
    library.python(LAUNCH, env=env)
    assert len(hip.launches()) == 1
    broken = library.start("script.py", program=[], env=env | {"BUILD_FARM_RELEASE": "dmeo"})
    assert "did you mean `demo`?" in broken.communicate()[1] and broken.returncode == 1


def test_run_passes_on_the_exit_code_and_keeps_the_programs_own_sitecustomize(library):
    library.write("site/sitecustomize.py", "print('customized')")
    path = os.pathsep.join([str(library.folder / "site"), os.environ.get("PYTHONPATH", "")])
    said = library.served("raise SystemExit(7)", env={"PYTHONPATH": path}, expect=7).stdout
    assert said.endswith("customized\n")
    library.run("run", "demo", "--", "no-such-program", expect=127)
    library.run("run", "demo", "--store", "nowhere", "--", "true", expect=3)
    assert "after `--`" in library.run("run", "demo", "true", expect=2).stderr


def test_several_releases_threads_and_devices(library, hip):
    library.manifest(
        '- {name: a, kernel: "ops:scale", signature: {x: "*fp32", n: i32}, configs: {BLOCK: 64}}',
        name="more",
        file="more.yaml",
        targets="gfx950",
    )
    library.run("build", "more.yaml")
    body = """
        from concurrent.futures import ThreadPoolExecutor
        def serve(thread):
            triton.runtime.driver.active.set_current_device(thread % 2)
            for _ in range(100):
                ops.scale[(thread + 1,)](Tensor(), thread + 2, BLOCK=64)
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(serve, range(4)))
        print(build_farm.counts())
        triton.runtime.driver.active.set_current_device(2)
        attempt(ops.scale[(1,)], Tensor(), 2, BLOCK=64)
    """
    said = library.served(script(body), refs=["demo", "more"], env={"STAND_IN_ARCH": "gfx942,gfx950,gfx90a"}).stdout
    assert "hits=200, inexact_hits=200" in said and "WrongDeviceError" in said
    seen = {(x["grid"][0] - 1, x["device"], x["arguments"][16:24]) for x in hip.calls("launch")}
    assert seen == {(t, t % 2, struct.pack("<i", t + 2).hex()) for t in range(4)}
    assert len(hip.calls("load")) == 2


def test_hooks_are_called_as_triton_calls_them(library):
    body = """
        runtime = triton.knobs.runtime
        ops.scale.add_pre_run_hook(lambda *arguments, **keywords: print("before", arguments[1]))
        ops.scale.launch_metadata = lambda grid, metadata, arguments: {"n": arguments["n"], "warps": metadata.num_warps}
        runtime.launch_enter_hook.add(lambda lazy: print("enter", *map(lazy.get().get, ["name", "n", "warps"])))
        runtime.launch_exit_hook = lambda lazy: print("exit")
        kernel = ops.scale[(1,)](Tensor(), 17, BLOCK=64)
        print(isinstance(kernel, triton.compiler.CompiledKernel), kernel.n_regs > 0, kernel.asm["hsaco"][1:4])
    """
    assert library.served(script(body)).stdout == "before 17\nenter scale 17 4\nexit\nTrue True b'ELF'\n"


def test_activate_can_load_everything_before_the_server_forbids_loads(library, hip):
    activate = 'import os, build_farm; build_farm.activate("demo", preload=True)'
    library.python(f"{activate}\nos.environ['STAND_IN_FORBID_LOADS'] = '1'\n{LAUNCH}")
    assert len(hip.calls("load")) == len({v["digest"] for v in library.report["variants"] if v["target"] == "gfx942"})
    assert len(hip.launches()) == 1


def test_a_damaged_object_is_refused_with_its_digest_and_never_launched(library, hip):
    variants = [v for v in library.report["variants"] if (v["name"], v["target"]) == ("scale", "gfx942")]
    damaged, intact = (v["digest"] for v in sorted(variants, key=lambda v: v["config"]["BLOCK"]))
    layout = json.loads(next(library.store.glob("layouts/*")).read_text())
    pack = library.store / "packs" / layout["packs"]["gfx942"][0]
    data = bytearray(pack.read_bytes())
    # Point one index record at the other object. That still loads and runs, so only its digest can tell.
    to, source = (data.rindex(bytes.fromhex(digest.removeprefix("sha256:"))) + 32 for digest in (damaged, intact))
    data[to : to + 16] = data[source : source + 16]
    pack.write_bytes(data)
    body = """
        for block in (64, 128):
            attempt(ops.scale[(1,)], Tensor(), 17, BLOCK=block)
        attempt(build_farm.preload)
    """
    said = library.served(script(body)).stdout
    assert [launch["digest"] for launch in hip.launches()] == [intact]
    assert said.count(f"DamagedStoreError {damaged}") == 2
    library.run("preflight", "demo", expect=3)


def test_it_works_from_a_moved_read_only_store_with_no_compiler_no_home_and_no_root(library, hip):
    moved = library.folder / "moved, 100% elsewhere"
    shutil.move(library.store, moved)
    for path in [moved, *moved.rglob("*")]:
        path.chmod(path.stat().st_mode & ~(stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH))
    # Root gives up its power to ignore permissions, since another user might not be able to read this Python.
    drop = "import ctypes; ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())\n"
    probe = f"import os; assert not os.access({str(moved)!r}, os.W_OK, effective_ids=True)\n"
    library.write("serve.py", drop + probe + LAUNCH)
    library.run(
        "run", "demo", "--store", moved, "--", "/usr/bin/env", "-u", "HOME", "PATH=", sys.executable, "serve.py"
    )
    assert len(hip.launches()) == 1


def test_it_serves_cuda_too(library, cuda, monkeypatch):
    monkeypatch.delenv("BUILD_FARM_HIP_LIBRARY")
    library.served(LAUNCH)
    assert [(launch["block"], launch["first"]) for launch in cuda.launches()] == [([128, 1, 1], 0x10000)]


def test_a_function_constexpr_is_watched_too_and_a_positional_option_name_round_trips(library, hip):
    library.kernels(
        """
        import consts

        @triton.jit
        def gain(x):
            return tl.load(x) * consts.GAIN

        @triton.jit
        def apply(x, F: tl.constexpr, num_stages: tl.constexpr):
            tl.store(x, F(x) + num_stages)
        """,
        "more.py",
    )
    launch = "import more\nattempt(more.apply[(1,)], Tensor(), more.gain, 5)\n"
    program, env = library.write("serve.py", script(launch)), {"TRITON_CACHE_DIR": str(library.folder / "cache")}
    library.run("record", "--to", "seen", "--", sys.executable, program, env=env)
    library.manifest("- {name: seen, recording: seen}")
    library.build()
    said = library.served(script(f"{launch}more.consts.GAIN = 3\n{launch}"), "--exact").stdout
    assert said.count("MissError") == 1 and len(hip.launches()) == 2


def test_a_miss_log_that_is_an_unrelated_file_is_only_appended_to(library):
    log = library.write("app.log", "zebra\n  apple\n")
    library.served(script("attempt(ops.absent[(1,)], Tensor())"), "--miss-log", log)
    assert log.read_text().startswith('zebra\n  apple\n{"format": 1, "kernel": "ops:absent"')
