import ctypes
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import build_farm
from build_farm.runtime.launcher import Launcher
from tests.support.project import REPOSITORY, SCALE, Project
from tests.support.tensors import Tensor

pytestmark = pytest.mark.triton

KERNELS = """
@triton.jit
def halve(x):
    return x / 2

@triton.jit
def negate(x):
    return -x

@triton.jit
def convert(x, AS: tl.constexpr, THEN: tl.constexpr, step=3):
    tl.store(x, THEN(tl.load(x + step).to(AS)))

@triton.jit
def fill(x, value, flag, other):
    tl.store(x, value, flag)

guessed = triton.heuristics({"BLOCK": lambda args: 64})(scale)
tuned = triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128}, pre_hook=print)], ["n"])(scale)
"""
ENTRIES = """
- name: scale
  kernel: ops:scale
  signature:
    - {x: "*fp32:16", n: i32}
    - {x: "*fp32:16:small", n: "i32:16"}
    - {x: "*fp32:16:small", n: 1}
    - {x: "*fp32:16:small", n: i64}
    - {x: "*fp32:large", n: i32}
  configs: [{BLOCK: 64}]
- {name: small, kernel: "ops:scale", signature: &one {x: "*fp32:16:small", n: i32}, configs: {BLOCK: 256}}
- {name: several, kernel: "ops:scale", signature: *one, matrix: {BLOCK: [64, 128], num_warps: [2, 4], waves_per_eu: 2}}
- {name: typed, kernel: "ops:scale", signature: {n: i32}, matrix: {x: ["*fp16:large", "*bf16:large"], BLOCK: 64}}
- {name: guessed, kernel: "ops:guessed", signature: *one, configs: {BLOCK: 64}}
- {name: tuned, kernel: "ops:tuned", signature: *one}
- {name: elsewhere, kernel: "ops:scale", signature: *one, configs: {BLOCK: 64}, targets: gfx950}
- name: convert
  kernel: ops:convert
  signature: {x: "*fp32:16:small"}
  matrix: {AS: [tl.float16, tl.float64], THEN: [{ref: "ops:halve"}, {ref: "ops:negate"}]}
- name: fill
  kernel: ops:fill
  signature: {x: "*fp32:small", flag: u1, other: null}
  matrix: {value: [fp32, 2.0]}
- {name: portable, kernel: "ops:scale", signature: *one, configs: {BLOCK: 64, waves_per_eu: 2}, targets: sm_90}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("library"))
    project.kernels(SCALE + KERNELS)
    project.manifest(ENTRIES)
    project.report = project.build()
    return project


@pytest.fixture
def release(library):
    return build_farm.open_release("demo", store=library.store)


def launched(library, hip, entry="scale"):
    digest = hip.launches()[-1]["digest"]
    return [v for v in library.report["variants"] if v["name"] == entry and v["digest"] == digest]


def array(address=0x10000, typestr="<f4", shape=(8,), strides=None):
    interface = {"data": (address, False), "typestr": typestr, "shape": shape, "strides": strides, "version": 3}
    return SimpleNamespace(__cuda_array_interface__=interface)


CHOICES = [
    (Tensor(), 17, "*fp32:16:small", "i32"),
    (Tensor(), 32, "*fp32:16:small", "i32:16"),
    (Tensor(), 1, "*fp32:16:small", "1"),
    (Tensor(), -16, "*fp32:16:small", "i32:16"),
    (Tensor(), 2**31 - 1, "*fp32:16:small", "i32"),
    (Tensor(), 2**31, "*fp32:16:small", "i64"),
    (Tensor(), -(2**31) - 1, "*fp32:16:small", "i64"),
    (Tensor(size=2**31 - 1), 32, "*fp32:16:small", "i32:16"),
    (Tensor(size=2**31), 32, "*fp32:16:large", "i32"),
    (Tensor(address=0x10004), 1, "*fp32:large", "i32"),
    (0x7F0000000000, 32, "*fp32:16:large", "i32"),
    (ctypes.c_void_p(0x10004), 32, "*fp32:large", "i32"),
    (array(), 32, "*fp32:16:small", "i32:16"),
    (array(shape=(2**29,)), 32, "*fp32:16:large", "i32"),
    (array(shape=(2, 2), strides=(2**31, 4)), 32, "*fp32:16:large", "i32"),
]


def test_the_most_specialized_variant_that_the_arguments_meet_is_launched(library, release, hip):
    for x, n, *signature in CHOICES * 2:
        release.kernel("scale")[(1,)](x, n)
        assert signature in [list(v["signature"].values()) for v in launched(library, hip)], (x, n)


def test_torch_tensors_are_judged_by_their_address_and_their_whole_storage(library, release, hip):
    small, huge = torch.zeros(64), torch.empty(2**29 + 4)
    for x, expected in [(small, "*fp32:16:small"), (small[1:], "*fp32:large"), (huge[:8], "*fp32:16:large")]:
        release.kernel("scale")[(1,)](x, 17)
        assert expected in [v["signature"]["x"] for v in launched(library, hip)]
        assert hip.slots()[:2] == [struct.pack("<Q", x.data_ptr()), struct.pack("<i", 17)]


@pytest.fixture
def on_gpu(monkeypatch):
    """torch, with tensors that claim to be on the GPU, which a fast path requires."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: not hasattr(tensor, "on_host")), raising=False)
    monkeypatch.setenv("STAND_IN_NO_HOST_MEMORY", "1")
    return torch


def outcome(kernel, hip, grid, *arguments, **named):
    before = len(hip.calls("launch"))
    try:
        kernel[grid](*arguments, **named)
    except build_farm.LaunchError as error:
        assert len(hip.calls("launch")) == before
        return type(error), str(error)
    return hip.launches()[before:]


def test_a_fast_path_changes_nothing_for_any_other_call(library, hip, on_gpu, monkeypatch):
    x, huge, host = on_gpu.zeros(64), on_gpu.empty(2**29 + 4)[:8], on_gpu.zeros(64)
    host.on_host = True
    tensors = [x, x[4:], x[1:], huge, x.half(), host, on_gpu.nn.Parameter(x), 0x7F0000000000, None]
    numbers = [32, 48, 17, 1, 0, -16, 2**31 - 16, 2**31, 2**32 + 16, 2**63, 32.0, True, False]
    calls = [((2,), (tensor, 32), {}) for tensor in tensors] + [((2,), (x, n), {}) for n in numbers]
    calls += [(grid, (x, 32), {}) for grid in (3, (3, 2), (1, 2, 3), (0,), (-1,), (1.0,), (2**32,), (1, 70000), None)]
    calls += [((2,), (x, 32), named) for named in ({"stream": 7}, {"stream": None}, {"stream": -1}, {"BLOCK": 1})]
    calls += [((2,), (x,), {}), ((2,), (x, 32, 1), {}), ((2,), (x,), {"n": 32})]

    def fresh():
        return build_farm.open_release("demo", library.store).kernel("scale")

    expected = [outcome(fresh(), hip, grid, *arguments, **named) for grid, arguments, named in calls]
    usual = [((2,), x, 32), (2, x[1:], 17), ((2, 2), huge, 1), ((2,), x, 1), ((2,), x, 2**31), ((2,), 2**40, 17)]
    for grid, *arguments in usual:
        kernel = fresh()
        first = [outcome(kernel, hip, grid, *arguments) for _ in range(2)]
        with monkeypatch.context() as patched:
            patched.setattr(Launcher, "__call__", None)  # The general path now fails, so this must bypass it.
            assert first == [outcome(kernel, hip, grid, *arguments)] * 2
        (hip.folder / "calls").unlink()
        assert [outcome(kernel, hip, grid, *arguments, **named) for grid, arguments, named in calls] == expected


def test_fast_paths_for_floats_bools_and_none_change_nothing_either(library, hip, on_gpu):
    x = on_gpu.zeros(4)
    calls = [(x, value, True, None) for value in (0.5, 2.0, 2, -0.0, 1e300, float("nan"), None)]
    calls += [(x[1:], 0.5, False, None), (x, 0.5, 1, None), (x, 0.5, True, x)]
    kernels = [build_farm.open_release("demo", library.store).kernel("fill") for _ in range(len(calls) + 1)]
    expected = [outcome(kernels.pop(), hip, (1,), *arguments) for arguments in calls]
    for arguments in calls[:2] * 2:
        kernels[0][(1,)](*arguments)
    assert [outcome(kernels[0], hip, (1,), *arguments) for arguments in calls] == expected
    assert expected[0][0]["digest"] != expected[1][0]["digest"]


def test_a_fast_path_follows_the_current_device(release, hip, hip_library, on_gpu, monkeypatch):
    monkeypatch.setenv("STAND_IN_ARCH", "gfx942,gfx942")
    launch, x = release.kernel("small")[(1,)], on_gpu.zeros(4)
    for device in (1, 1, 1, 0, 0, 0, 1, 0):
        ctypes.CDLL(str(hip_library)).hipSetDevice(device)
        launch(x, 5)
    assert [launch["device"] for launch in hip.launches()] == [1, 1, 1, 0, 0, 0, 1, 0]


def test_a_tensor_that_the_gpu_cannot_reach_is_refused(release, hip, monkeypatch):
    monkeypatch.setenv("STAND_IN_NO_HOST_MEMORY", "1")
    with pytest.raises(build_farm.ArgumentError, match="on cpu cannot be reached"):
        release.kernel("scale")[(1,)](torch.zeros(4), 4)
    assert not hip.launches()


@pytest.mark.parametrize(
    ("x", "n", "said"),
    [
        (Tensor(size=2**31), 5, "`x` is *fp32:16:large, and was built as *fp32:16:small"),
        (0x10000, 5, "was built as *fp32:16:small"),
        (Tensor(address=4), 5, "`x` is *fp32:small"),
        (Tensor("float16"), 5, "`x` is *fp16"),
        (None, 5, "`x` is None"),
        (Tensor(), 2**31, "`n` is 2147483648, and was built as i32"),
        (Tensor(), 5.0, "`n` is 5.0"),
    ],
)
def test_a_variant_whose_assumptions_are_broken_is_never_launched(release, hip, x, n, said):
    with pytest.raises(build_farm.NoVariantError) as raised:
        release.kernel("small")[(1,)](x, n)
    assert said in str(raised.value)
    assert "The release holds:\n  x: *fp32:16:small, n: i32" in str(raised.value)
    assert not hip.launches()


def test_the_caller_names_all_that_varies(release, hip):
    with pytest.raises(build_farm.AmbiguousVariantError, match=r"also name num_warps \([24], [24]\)"):
        release.kernel("several", BLOCK=64)
    with pytest.raises(build_farm.NoVariantError, match=r"(?s)no variant with BLOCK=32.*BLOCK=128 num_warps=2"):
        release.kernel("several", BLOCK=32)
    with pytest.raises(build_farm.NoVariantError, match="did you mean `num_warps`"):
        release.kernel("several", BLOCK=64, num_warp=2)
    with pytest.raises(build_farm.NoVariantError, match="did you mean `several`"):
        release.kernel("severel")
    for warps in (2, 4):
        release.kernel("several", BLOCK=64, num_warps=warps)[(1,)](Tensor(), 5)
    assert [launch["block"] for launch in hip.launches()] == [[128, 1, 1], [256, 1, 1]]


def test_what_heuristics_would_set_must_be_named_and_a_pre_hook_is_refused(release, hip):
    with pytest.raises(build_farm.AmbiguousVariantError, match=r"name BLOCK\. @heuristics"):
        release.kernel("guessed")
    with pytest.raises(build_farm.LaunchError, match="pre_hook"):
        release.kernel("tuned", BLOCK=128)
    for entry in ("guessed", "tuned"):
        release.kernel(entry, BLOCK=64)[(1,)](Tensor(), 5)
    assert len(hip.launches()) == 2


def test_a_raw_pointer_is_ambiguous_between_element_types(library, release, hip):
    with pytest.raises(build_farm.AmbiguousVariantError, match="raw pointer"):
        release.kernel("typed")[(1,)](0x1000, 5)
    release.kernel("typed", x="*bf16:large")[(1,)](0x1000, 5)
    assert launched(library, hip, "typed")[0]["signature"]["x"] == "*bf16:large"


def test_dtype_and_function_constexprs_are_named_without_triton(library, release, hip):
    release.kernel("convert", AS="tl.float64", THEN="negate")[1](Tensor())
    assert launched(library, hip, "convert")[0]["config"] == {"AS": {"dtype": "fp64"}, "THEN": {"ref": "ops:negate"}}
    assert hip.slots()[1] == struct.pack("<i", 3)


def test_grids_keywords_and_streams(release, hip):
    kernel = release.kernel("small")
    kernel[lambda meta: (-(-meta["n"] // meta["BLOCK"]), 2)](n=1000, x=Tensor(), stream=2**40, BLOCK=256)
    kernel[[7]](Tensor(), 5, stream=SimpleNamespace(cuda_stream=9))
    kernel[(0, 4)](Tensor(), 5)
    kernel[(1, 2, 3)](Tensor(), 5)
    assert [(x["grid"], x["stream"]) for x in hip.launches()] == [([4, 2, 1], 2**40), ([7, 1, 1], 9), ([1, 2, 3], 0)]
    assert len(hip.calls("load")) == 1


@pytest.mark.parametrize(
    ("grid", "arguments", "named"),
    [
        ((), (Tensor(), 5), {}),
        ((1, 1, 1, 1), (Tensor(), 5), {}),
        ((-1,), (Tensor(), 5), {}),
        ((1.5,), (Tensor(), 5), {}),
        ((2**32,), (Tensor(), 5), {}),
        ((1,), (Tensor(),), {}),
        ((1,), (Tensor(), 5, 256), {}),
        ((1,), ([1.0], 5), {}),
        ((1,), (Tensor(), 5), {"BLOCK": 64}),
        ((1,), (Tensor(), 5), {"n": 5}),
        ((1,), (Tensor(), 5), {"stream": "main"}),
    ],
)
def test_an_invalid_launch_is_refused(release, hip, grid, arguments, named):
    with pytest.raises(build_farm.ArgumentError):
        release.kernel("small")[grid](*arguments, **named)
    assert not hip.launches()


def test_a_launch_that_the_driver_refuses_raises(release, hip):
    with pytest.raises(build_farm.DriverError, match="refused by the stand-in"):
        release.kernel("small")[(1, 70000)](Tensor(), 5)


def test_torchs_current_stream_is_used_once_torch_uses_the_gpu(release, hip, monkeypatch):
    release.kernel("small")[(1,)](Tensor(), 5)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 77, raising=False)
    release.kernel("small")[(1,)](Tensor(), 5)
    assert [launch["stream"] for launch in hip.launches()] == [0, 77]


def test_threads_on_several_devices_keep_their_arguments_apart(release, hip, hip_library, monkeypatch):
    monkeypatch.setenv("STAND_IN_ARCH", "gfx942,gfx942")
    kernel, together = release.kernel("small"), threading.Barrier(4)

    def serve(thread):
        ctypes.CDLL(str(hip_library)).hipSetDevice(thread % 2)
        together.wait()
        for _ in range(200):
            kernel[(thread + 1,)](Tensor(address=16 * thread), thread)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(serve, range(4)))
    seen = {(x["grid"][0] - 1, x["device"], x["arguments"][:24]) for x in hip.calls("launch")}
    assert seen == {(t, t % 2, struct.pack("<Qi", 16 * t, t).hex()) for t in range(4)}
    assert sorted(load["device"] for load in hip.calls("load")) == [0, 1]


def test_no_gpu_and_the_wrong_gpu_say_what_the_release_holds(release, hip, monkeypatch):
    with monkeypatch.context() as absent:
        absent.setenv("BUILD_FARM_HIP_LIBRARY", "/nowhere/libamdhip64.so")
        with pytest.raises(build_farm.NoDeviceError, match=r"/nowhere.*It holds convert, .* for gfx942, gfx950"):
            release.kernel("small")
    with pytest.raises(build_farm.WrongDeviceError, match="holds `elsewhere` only for gfx950"):
        release.kernel("elsewhere")
    monkeypatch.setenv("STAND_IN_ARCH", "gfx90a")
    with pytest.raises(build_farm.WrongDeviceError, match=r"is a gfx90a.* for gfx942, gfx950, sm_90"):
        release.kernel("small")


def test_another_vendors_option_may_be_named(release, cuda):
    release.kernel("portable", waves_per_eu=2)[(3,)](Tensor(size=2**33), 5)
    assert cuda.launches()[0]["grid"] == [3, 1, 1]


def test_cuda_gets_attributes_shared_memory_and_a_context_in_every_thread(project, cuda, on_gpu):
    project.run("build", REPOSITORY / "tests/support/launch_kernels.yaml", "--target", "sm_90", "--tag", "t")
    release = build_farm.open_release("launches:t", project.store)
    kernels = [release.kernel(name) for name in ("cluster", "early_start", "transpose")]
    x = on_gpu.zeros(4)
    for kernel in [*kernels, release.kernel("copy", launch_cooperative_grid=True)] * 3:
        with ThreadPoolExecutor(1) as fresh_thread:
            fresh_thread.submit(kernel[(3,)], x, x, stream=5).result()
    seen = [(x["grid"][0], x["cluster"], x["early_start"], x["cooperative"]) for x in cuda.launches()]
    assert seen == [(6, 2, 0, 0), (3, 1, 1, 0), (3, 1, 0, 0), (3, 1, 0, 1)] * 3
    assert {(it["first"], it["stream"]) for it in cuda.launches()} == {(x.data_ptr(), 5)}


def test_launching_imports_no_compiler_and_writes_nothing(built, hip):
    before = {path: path.stat().st_mtime_ns for path in built.store.rglob("*")}
    script = """
        import sys, build_farm
        from tests.support.tensors import Tensor
        build_farm.open_release("demo").kernel("scale", BLOCK=64)[(1,)](Tensor(), 5)
        print(*{name.partition(".")[0] for name in sys.modules})
    """
    env = {"PATH": "", "HOME": "/nowhere", "PYTHONPATH": ":".join([str(REPOSITORY), *sys.path])}
    imported = set(built.python(script, env=env).stdout.split())
    assert len(hip.launches()) == 1
    assert not imported & {"triton", "torch", "boto3", "dask", "yaml", "click", "rich"}
    assert before == {path: path.stat().st_mtime_ns for path in built.store.rglob("*")}
