"""A program that uses the JIT's interface prints the same under the JIT, under `record`, and under `run`."""

import json
import sys

import pytest

from tests.support.project import PRELUDE, REPOSITORY

pytestmark = pytest.mark.triton

KERNELS = """
from triton.runtime.autotuner import Autotuner

TIMED = []

def time_it(call, quantiles):
    call()
    TIMED.append(None)
    return [-len(TIMED)] * 3

@triton.jit
def plain(x, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 512)
    tl.store(x + tl.arange(0, BLOCK), n)

class Own(Autotuner):
    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args))
        self.best_config = min(self.configs, key=lambda config: self._bench(*args, config=config, **kwargs))
        return self.fn.run(*args, **kwargs, **self.best_config.all_kwargs())

CONFIGS = [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in ((16, 1), (32, 1), (64, 32))]

@triton.jit
def _own(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 2)

own = Own(_own, _own.arg_names, CONFIGS, [], None, None, do_bench=time_it)

@triton.autotune(CONFIGS[:2], ["n"], reset_to_zero=["x"], do_bench=time_it, cache_results=True)
@triton.jit
def adds(x, n, BLOCK: tl.constexpr):
    tl.atomic_add(x + tl.arange(0, BLOCK), 1.0)

@triton.heuristics({"ONE": lambda args: 1})
@triton.autotune(CONFIGS[:2], [], do_bench=time_it)
@triton.jit
def wrapped(x, ONE: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), ONE)
"""
HEAD = """
import sys, triton, ops
from concurrent.futures import ThreadPoolExecutor
from fake import Tensor

if sys.argv[1:]:
    import triton_on_stand_in
    triton_on_stand_in.install()

class Sum(Tensor):
    is_zero = False

    def zero_(self):
        self.is_zero = True
"""
PROGRAM = """
kernel = ops.plain[(1,)](Tensor(), 1, BLOCK=16)
print(kernel.src.signature, kernel.src.constants, kernel.src.attrs[0,], kernel.src.fn is ops.plain, kernel.name)
print(kernel.packed_metadata, kernel.metadata.num_stages, kernel.metadata.target, type(kernel.metadata_group))
print([item.name for item in ops.plain.device_caches[0][0].values()])

with ThreadPoolExecutor(2) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
    futures = [ops.plain.warmup(Tensor(), 5, BLOCK=block, grid=(1,)) for block in (32, 512)]
print(futures[0].result().name)

ops.plain.warmup(Tensor(), 5, BLOCK=64, num_warps=32, grid=(1,))
for warps in (32, 8):
    try:
        ops.plain[(1,)](Tensor(), 5, BLOCK=64, num_warps=warps)
    except triton.OutOfResources:
        print(warps, "warps do not fit")

ops.own[(1,)](Tensor())
ops.adds[(1,)](total := Sum(), 3)
print(ops.own.best_config.kwargs, ops.adds.best_config.kwargs, total.is_zero)
ops.wrapped.warmup(Tensor(), grid=(1,))

if sys.argv[1:]:
    triton.knobs.runtime.jit_cache_hook = lambda compile, **_: open("data", "w").write(compile["specialization_data"])
    ops.plain.warmup(Tensor(), 5, BLOCK=128, grid=(1,))
    triton.knobs.runtime.jit_cache_hook = None
print(ops.plain.preload(open("data").read()).name)
"""


@pytest.fixture
def app(project, hip):
    project.kernels(KERNELS)
    for name, copy in (("tensors.py", "fake.py"), ("triton_on_stand_in.py",) * 2):
        project.write(copy, (REPOSITORY / "tests/support" / name).read_text())
    return project


def test_a_recorded_program_behaves_as_under_the_jit(app):
    script = app.write("serve.py", HEAD + PROGRAM)
    expected = app.run("jit", program=[script], env={"TRITON_CACHE_DIR": "jit"}).stdout
    assert "32 warps do not fit\n{'BLOCK': 32} {'BLOCK': 32} True\n" in expected
    recorded = app.run("record", "--to", "seen", "--", sys.executable, script, env={"TRITON_CACHE_DIR": "recorded"})
    assert recorded.stdout == expected
    lines = list(map(json.loads, (app.folder / "seen").open()))
    assert [line["config"]["BLOCK"] for line in lines if line.get("fails")] == [512, 64]
    assert not any("unservable" in line for line in lines)

    app.manifest("- {name: seen, recording: seen, generalize: false}")
    app.build()
    tail = "import build_farm\nprint(ops.TIMED, build_farm.counts().misses)"
    assert app.served(HEAD + PROGRAM + tail, "--exact", "--no-autotune").stdout == expected + "[] 1\n"


def test_cache_results_spares_the_second_start_and_needs_no_folder(app):
    app.manifest('- {name: adds, kernel: "ops:adds", signature: {x: "*fp32", n: i32}}')
    app.build()
    script = app.write(
        "serve.py", HEAD + "ops.adds[(1,)](Sum(), 3); print(ops.adds.best_config.kwargs, len(ops.TIMED))"
    )
    starts = [
        app.run("run", "demo", "--", sys.executable, script, env={"TRITON_CACHE_DIR": folder}).stdout
        for folder in ("cache", "cache", "/dev/null/cache")
    ]
    assert starts == [f"{{'BLOCK': 32}} {timed}\n" for timed in (2, 0, 2)]


def test_a_deferred_warm_up_misses_only_when_its_kernel_is_used(library, hip):
    script = """
kernel = ops.scale.warmup(Tensor(), 5, BLOCK=8, grid=(1,))
kernel._init_handles()
print(ops.scale.warmup(Tensor(), 5, BLOCK=64, grid=(1,)).name, build_farm.counts().misses)
attempt(lambda: kernel.n_regs)
attempt(lambda: kernel[(1, 1, 1)](Tensor(), 5, 8))
attempt(ops.scale[(1,)], Tensor(), 5, BLOCK=8)
"""
    said = library.served(PRELUDE + script, "--defer-warmup").stdout
    assert said.startswith("scale 0\n") and said.count("MissError ops:scale on gfx942 has no variant") == 3
    assert not hip.launches()

    warm_up = "import ops, torch; ops.scale.warmup(torch.float32, 5, BLOCK=8, grid=(1,))"
    program = f"{warm_up}; ops.scale[(1,)](torch.empty(5, device='cuda'), 5, BLOCK=64)"
    for options, code in ((["--defer-warmup"], 0), ([], 1)):
        library.run("check", "demo", "--target", "gfx942", *options, "--", sys.executable, "-c", program, expect=code)


CORNERS = """
@triton.autotune(CONFIGS[:2], ["n"], do_bench=time_it)
@triton.jit
def narrowed(x, n, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 3)

@triton.autotune(CONFIGS[:1], ["SIZES"])
@triton.jit
def lone(x, SIZES, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 4)

@triton.heuristics({"N": lambda args: args.pop("n"), "BLOCK": lambda args: 8 * args["n"]})
@triton.jit
def pops(x, n, N: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), N)

if triton.__version__ >= "3.9":
    @triton.jit
    def starred(x, *rest):
        tl.store(x, len(rest))
"""
IN_CORNERS = """
import gc, weakref

ops.narrowed[(1,)](Tensor(), 7)  # The JIT imports torch here, which leaves cycles of its own.
gc.disable()
freed = weakref.ref(x := Tensor())
ops.narrowed[(1,)](x, 5)
del x
print("freed after timing:", freed() is None, ops.narrowed.best_config.kwargs)
ops.narrowed.configs = ops.CONFIGS[:1]
ops.narrowed[(1,)](Tensor(), 5)
print(ops.narrowed.best_config.kwargs)

Tensor.__hash__ = None
ops.lone[(1,)](Tensor(), Tensor())
print(ops.lone.cache, ops.pops[(1,)](Tensor(), 2).name)

for rest in [(None,)] * 4 + [(None,) * 9] * 4 if hasattr(ops, "starred") else ():
    ops.starred[lambda meta: (2 if meta["rest"] else 3,)](Tensor(), *rest)

for hook in (triton.knobs.runtime.kernel_load_start_hook, triton.knobs.runtime.kernel_load_end_hook):
    hook.add(lambda module, function, name, *rest: print("load", name, bool(module), module != function))
for grid in [(5, 1, 1, 7), (6,)] * 2:
    kernel = ops.plain[grid](Tensor(), 5, BLOCK=16)
print(kernel.metadata.profile_scratch_align, repr(kernel.metadata.instrumentation_mode))

triton.knobs.runtime.kernel_load_start_hook.calls.clear()
try:
    ops.plain.warmup(Tensor(), 5, BLOCK=64, num_warps=32, grid=(1,))._init_handles()
except triton.OutOfResources:
    print("it does not fit")
"""


def test_tuners_grids_and_load_hooks_behave_as_under_the_jit(app, hip):
    app.kernels(KERNELS + CORNERS)
    script, env = app.write("serve.py", HEAD + IN_CORNERS), {"TRITON_CACHE_DIR": "jit"}
    expected = app.run("jit", program=[script], env=env).stdout
    assert expected.startswith("freed after timing: True {'BLOCK': 32}\n{'BLOCK': 16}\n{} pops\nload plain False")
    grids = [launch["grid"] for launch in hip.launches()]
    assert app.run("record", "--to", "seen", "--", sys.executable, script, env=env).stdout == expected

    app.manifest("- {name: seen, recording: seen, generalize: false}")
    app.build()
    before = len(hip.launches())
    assert app.served(HEAD + IN_CORNERS).stdout == expected
    assert [launch["grid"] for launch in hip.launches()[before:]] == grids[2:3] + grids[5:]  # No timing.
    assert "load" not in app.served(HEAD + IN_CORNERS, "--preload").stdout


def test_a_kernel_whose_debug_is_set_between_launches_is_stale(library):
    script = """
for _ in range(3):
    ops.scale[(1,)](Tensor(), 5, BLOCK=64)
ops.scale.debug = True
attempt(ops.scale[(1,)], Tensor(), 5, BLOCK=64)
"""
    assert library.served(PRELUDE + script).stdout.startswith("StaleKernelError ops:scale")


def test_the_interpreter_still_tunes_and_warms_up(app):
    script = """
import ops, torch

ops.CONFIGS[0].pre_hook = ops.CONFIGS[1].pre_hook = lambda named: None
for _ in range(2):
    ops.adds[(1,)](x := torch.zeros(32), 3)
print(int(x.sum()), ops.adds.warmup(x, 3, grid=(1,)))
"""
    command = ["record", "--to", "seen", "--", sys.executable, app.write("serve.py", script)]
    app.edit("ops.py", ", cache_results=True", "")
    assert app.run(*command, env={"TRITON_INTERPRET": "1"}).stdout == "32 [None, None]\n"
