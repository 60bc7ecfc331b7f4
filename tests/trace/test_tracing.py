"""A trace is right, or it is loud."""

import textwrap
from pathlib import Path

import pytest

from tests.support.project import statuses

pytestmark = [pytest.mark.triton, pytest.mark.slow]

PRELUDE = """
import torch

@triton.jit
def mark(x, n, WHAT: tl.constexpr):
    tl.store(x, n)

def say(what, x=None, n=2):
    mark[(1,)](torch.empty(1, device="cuda") if x is None else x, n, what)
"""


def host(project, code, entries, **options):
    project.kernels(PRELUDE + textwrap.dedent(code))
    project.manifest(entries, **options)


def said(project, name=None):
    variants = project.json("plan", "demo.yaml")["variants"]
    return [variant["config"]["WHAT"] for variant in variants if name in (None, variant["name"])]


def test_every_point_is_called_and_each_variant_knows_its_shapes(project):
    code = "def f(x, w): say('narrow' if x.shape[0] <= 8 else 'wide', x, x.shape[0])"
    entry = '- {name: f, call: "ops:f", args: {x: "bf16[M, K]", w: "bf16[2 * K]"}, shapes: {M: 1..300, K: [8, 24]}}'
    host(project, code, entry, targets="sm_90")
    plan = project.json("plan", "demo.yaml")
    assert [(v["config"]["WHAT"], v["signature"]["n"], v["shapes"]) for v in plan["variants"]] == [
        ("narrow", "1", [{"K": "8, 24", "M": 1}]),
        ("narrow", "i32", [{"K": "8, 24", "M": "2..8"}]),
        ("wide", "i32", [{"K": "8, 24", "M": "9..300"}]),
        ("wide", "i32:16", [{"K": "8, 24", "M": "16..288 step 16"}]),
    ]
    assert (plan["traced"], plan["entries"][0]["without"]) == (600, {"n": 2, "WHAT": 3})
    text = project.run("plan", "demo.yaml").stdout
    assert "  n: 4 with it, 2 without" in text and "for K=8, 24 M=2..8" in text and "A cold build takes about" in text
    one, many = (
        project.build("-j", jobs, "--store", jobs, env={"XDG_CACHE_HOME": f"{project.folder}-{jobs}"}) for jobs in "15"
    )
    assert one["releases"] == many["releases"] and [v["status"] for v in one["variants"]] == ["built"] * 4


def test_every_form_of_argument_reaches_the_function(project):
    code = """
        def f(a, b, c, d, *rest, **named):
            tensors = [(str(t.dtype), tuple(t.shape), t.stride(), t.data_ptr() % 16) for t in (a, b, c)]
            say(repr((tensors, rest, named)), d)
        def model(M):
            layer = torch.nn.Linear(M, 4).to("cuda")
            with torch.device("cuda"):
                say(M, layer(torch.ones(2, M)))
    """
    entries = """
        - name: f
          call: ops:f
          args: ["fp8[M, 4].T", "DT[M, 4]:stride(8, 1)", "fp32[cdiv(M, 2)]:unaligned", "i8[M]:large", M - 1, silu, null]
          kwargs: {out: torch.float16, flag: [true, false], pair: {tuple: [M, {text: M}]}, config: {BLOCK: 16}}
          shapes: {M: 3, DT: bf16}
        - {name: model, call: "ops:model", shapes: {M: [5, 7]}}
    """
    host(project, code, entries)
    second, first, *model = project.json("plan", "demo.yaml")["variants"]
    assert first["config"]["WHAT"] == (
        "([('torch.float8_e4m3fnuz', (4, 3), (1, 4), 0), ('torch.bfloat16', (3, 4), (8, 1), 0), "
        "('torch.float32', (2,), (1,), 4)], (2, 'silu', None), "
        "{'out': torch.float16, 'flag': True, 'pair': (3, 'M'), 'config': {'BLOCK': 16}})"
    )
    assert "'flag': False" in second["config"]["WHAT"]
    assert first["signature"]["x"] == "*i8:16:large"
    assert [(v["config"]["WHAT"], v["signature"]["x"]) for v in model] == [(n, "*fp32:16:small") for n in (5, 7)]


def test_host_code_sees_the_target(project):
    code = """
        AT_IMPORT = triton.runtime.driver.active.get_current_target().arch, bool(torch.version.hip)
        def f(x):
            gpu, utils = torch.cuda.get_device_properties(x.device), triton.runtime.driver.active.utils
            assert x.is_cuda and x.device.type == "cuda" and torch.cuda.is_available() and not x.is_meta
            assert gpu.multi_processor_count == utils.get_device_properties(0)["multiprocessor_count"]
            with torch.cuda.device(x.device):
                say((*AT_IMPORT, gpu.multi_processor_count, torch.cuda.get_device_name(), str(x.dtype)))
    """
    top = "define_targets: {gfx942: {compute_units: 80, device_name: MI308X}}\n"
    host(project, code, '- {name: f, call: "ops:f", args: ["fp8[4]"]}', targets="gfx942, gfx950, sm_90", top=top)
    assert said(project) == [
        ["gfx942", True, 80, "MI308X", "torch.float8_e4m3fnuz"],
        ["gfx950", True, 256, "AMD Instinct MI355X", "torch.float8_e4m3fn"],
        [90, False, 132, "NVIDIA H100 80GB HBM3", "torch.float8_e4m3fn"],
    ]


def test_custom_ops_are_entered_and_backward_follows_autograd(project):
    code = """
        @torch.library.custom_op("demo::inner", mutates_args=())
        def inner(x: torch.Tensor) -> torch.Tensor:
            say("inner", x)
            return torch.empty_like(x)
        inner.register_fake(torch.empty_like)
        inner.register_autograd(lambda context, grad: say("backward", grad) or grad)

        library = torch.library.Library("demo", "FRAGMENT")
        library.define("outer(Tensor x) -> Tensor")
        library.impl("outer", lambda x: say("outer", x) or inner(x), "CUDA")
        library.impl("outer", torch.empty_like, "Meta")
        outer = torch.ops.demo.outer
        def layer(x): return inner(x * 2).sum()
    """
    entries = """
        - {name: outer, call: "ops:outer", args: ["fp32[4]"]}
        - {name: layer, call: "ops:layer", args: ["fp32[4]"], backward: true}
    """
    host(project, code, entries)
    assert (sorted(said(project, "outer")), sorted(said(project, "layer"))) == (
        ["inner", "outer"],
        ["backward", "inner"],
    )


def test_what_would_make_a_trace_wrong_is_an_error_with_its_place_and_shapes(project):
    code = """
        def silent(x):
            if len(x) > 4: say(1)
        def raises(x):
            assert len(x) % 10, f"bad length {len(x)}"
            say(1)
        def swallows(x):
            try: say(x.sum().item())
            except Exception: say(0)
        def compares(x): say(torch.equal(x, x))
        def lists(x): say(x.tolist()[0])
        def selects(x): say(len(x[x > 0]))
        def on_host(x): say(1, torch.empty(4))
        def counts(x): say(1, n := torch.zeros(1, device="cuda")), n.item()
        def dies(x): __import__("os").abort()
    """
    names = ["silent", "raises", "swallows", "compares", "lists", "selects", "on_host", "counts", "dies"]
    entry = '- {{name: {0}, call: "ops:{0}", args: ["fp32[M]"], shapes: {{M: 1..99}}}}\n'
    host(project, code, "".join(map(entry.format, names)))
    expected = [
        "the call launches no kernel\n  shapes  M=1..4  (4 of them)",
        "ops.py:16 raises AssertionError: bad length 10\n  shapes  M=10..90 step 10  (9 of them)",
        "ops.py:19 depends on a tensor's data",
        "ops.py:21 depends on a tensor's data",
        "ops.py:22 depends on a tensor's data",
        "ops.py:23 calls aten.index.Tensor, whose shape depends on data",
        "passes `x`, a tensor that is not on the GPU",
        "ops.py:25 depends on a tensor's data",
        "the process was killed by SIGABRT",
    ]
    for problem, name, phrase in zip(project.problems(), names, expected, strict=True):
        assert f"{name} on gfx942: " in problem and phrase in problem, problem


def test_listed_data_values_are_tried_in_every_combination(project):
    code = """
        def f(x):
            count = (x > 0).sum().item()
            same = torch.equal(x, x)
            if count: say((count, same))
    """
    entry = '- {name: f, call: "ops:f", args: ["fp32[M]"], shapes: {M: 9}, data: {"ops.py:14": [0, 1, M], f: [0, 1]}}'
    host(project, code, entry)
    assert sorted(said(project)) == [[1, False], [1, True], [9, False], [9, True]]


def test_mistakes_in_a_call_entry_are_named(project):
    entries = """
        - {name: a, call: "ops:say", args: {x: "bf16[M, k]"}, shapes: {M: 8..1, K: 4}}
        - {name: b, call: "ops:say", args: ["bfloat[4]:unalined", "i8[open(1)]"], shape: {M: 1}}
        - {name: c, call: "ops:mark"}
        - {name: d, call: "ops:say", shapes: {A: 1..9999, B: 1..9999}}
    """
    host(project, "", entries)
    problems = "\n".join(project.problems())
    for phrase in ("empty range `8..1`", "did you mean `K`?", "did you mean `bfloat16`?", "did you mean `unaligned`?"):
        assert phrase in problems
    for phrase in (
        "`open(1)` is not arithmetic",
        "did you mean `shapes`?",
        "is a kernel, not a host",
        "50,000,000 calls",
    ):
        assert phrase in problems


def test_a_plan_is_cached_on_all_that_it_read_sought_or_listed(project):
    code = """
        import os, pathlib
        def f():
            own = pathlib.Path("tables/own.txt")
            table = own if own.exists() else pathlib.Path("tables/default.txt")
            say(table.read_text() + str(len(os.listdir("more"))))
    """
    host(project, code, '- {name: f, call: "ops:f"}')
    project.write("tables/default.txt", "a")
    project.write("more/one", "")

    def plan():
        planned = project.json("plan", "demo.yaml")
        return planned["variants"][0]["config"]["WHAT"], planned["traced"]

    assert [plan(), plan()] == [("a1", 1), ("a1", 0)]
    project.write("tables/default.txt", "b")
    assert plan() == ("b1", 1)
    project.write("tables/own.txt", "c")
    assert plan() == ("c1", 1)
    project.write("more/two", "")
    assert plan() == ("c2", 1)
    project.edit("ops.py", "+ str(", "+ '!' + str(")
    assert plan() == ("c!2", 1)


def test_a_kernel_that_exists_only_inside_the_call_is_built_and_served(project, hip):
    code = """
        def f(x):
            GAIN = tl.constexpr(len(x))
            @triton.jit
            def inner(x):
                tl.store(x, GAIN)
            inner[(1,)](x)
    """
    host(project, code, '- {name: f, call: "ops:f", args: ["fp32[M]"], shapes: {M: [2, 3]}}')
    project.run("plan", "demo.yaml")
    report = project.build()
    assert statuses(report) == {"f": "built"}
    project.served("import ops, torch\nops.f(torch.zeros(2)); ops.f(torch.zeros(3))", "--exact")
    assert [launch["digest"] for launch in hip.launches()] == [v["digest"] for v in report["variants"]]


def test_a_tensor_subclass_still_sees_its_own_operators(project):
    code = """
        class Wrapped(torch.Tensor):
            @classmethod
            def __torch_dispatch__(cls, operator, types, args, kwargs=None):
                say(str(operator))
                return torch.empty(4, device="cuda")
        def f(x):
            x.view(4), x.view(2, 2)
            torch.Tensor._make_wrapper_subclass(Wrapped, (4,), device="meta").view(4)
    """
    host(project, code, '- {name: f, call: "ops:f", args: ["fp32[4]"]}')
    assert said(project) == ["aten.view.default"]


def test_ordinary_serving_code_is_traced_as_a_gpu_would_run_it(project):
    code = """
        from concurrent.futures import ThreadPoolExecutor

        @torch.library.custom_op("demo::op", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor:
            say("in a thread")
            return torch.empty_like(x)
        op.register_fake(torch.empty_like)

        @torch.inference_mode()
        def f(x, y):
            with torch.cuda.nvtx.range("layer"), ThreadPoolExecutor(1) as threads:
                threads.submit(op, x).result()
            q = x.view(2, 32, 4, 64).transpose(1, 2)
            stride = torch.nn.functional.scaled_dot_product_attention(q, q, q).stride(1)
            same = x.data_ptr() == y.data_ptr(), x.data_ptr() == x.view(-1).data_ptr()
            made = torch.empty(1, device=torch.accelerator.current_accelerator())
            say(str((stride, same, x.type(), bool(y.sum() > 0), y.tolist())), made, x.data_ptr())
    """
    host(project, code, '- {name: f, call: "ops:f", args: ["fp16[16384]", "i32[2]"], data: [3]}')
    variants = {v["config"]["WHAT"]: v["signature"]["n"] for v in project.json("plan", "demo.yaml")["variants"]}
    assert variants == {"in a thread": "i32", "(64, (False, True), 'torch.cuda.HalfTensor', True, [3, 3])": "i64:16"}


def test_an_unknown_device_property_is_refused_even_if_caught(project):
    code = """
        def guesses():
            say(getattr(torch.cuda.get_device_properties(0), "L2_cache_size", 0))
    """
    host(project, code, '- {name: b, call: "ops:guesses"}', targets="gfx1250")
    assert "reads the device's `L2_cache_size`" in project.problems()[0]


def test_known_values_need_no_data_and_a_guess_is_a_warning(project):
    code = """
        import amdsmi, fast_kernels
        def decode(M):
            lengths = torch.tensor([5, M], device="cuda")
            while (lengths < 12).any().item():
                lengths += 1
                say(int(lengths.max()))
        def generate(M):
            tokens, running = torch.tensor([1], device="cuda"), torch.ones(1, dtype=torch.bool, device="cuda")
            while running.any():
                torch.ops.fast.forward(logits := torch.empty(1, 100, device="cuda"))
                tokens = torch.cat([tokens, logits.argmax(-1)])
                running &= (tokens[-1] != 2) & (len(tokens) < 4)
                say(len(tokens))
        def machine(M):
            gpus = amdsmi.amdsmi_get_processor_handles()
            say((len(gpus), torch.version.hip, torch.cuda.get_device_properties(1).total_memory >> 30))
    """
    top = "define_targets: {gfx942: {device_count: 2, memory_gib: 256, runtime_version: 6.4.1}}\n"
    entry = '- {{name: {0}, call: "ops:{0}", shapes: {{M: 9}}, native_ops: ["fast::forward"]}}\n'
    entries = "".join(map(entry.format, ("decode", "generate", "machine")))
    host(project, code, entries, top=top + "native_ops: [fast_kernels]\n")
    plan = project.json("plan", "demo.yaml")
    assert [v["config"]["WHAT"] for v in plan["variants"]] == [*range(10, 17), 2, 3, 4, [2, "6.4.1", 256]]
    assert [warning["fields"] for warning in plan["warnings"]] == [{"call_site": "ops.py:21"}]


def test_a_failed_trace_has_a_log_and_a_fitting_hint_and_other_entries_are_still_planned(project):
    code = """
        def inner(): raise KeyError("deep")
        def raises(): inner()
        def native(): torch.ops.fast.scale()
        def takes(x): say(1)
        def works(): say(2)
        def wraps():
            try: import extension
            except ImportError: raise ImportError("no back end") from None
    """
    names = ("raises", "native", "takes", "works", "wraps")
    entries = "".join(f'- {{name: {name}, call: "ops:{name}"}}\n' for name in names)
    project.write("extension.so", "It needs libcuda.")
    host(project, code, entries)
    plan = project.json("plan", "demo.yaml", "-j", 1, "--timeout", 100, expect=2)
    raises, native, takes, wraps = plan["error"]["problems"]
    assert "`native_ops: [extension]`" in wraps["remedy"]
    assert [variant["name"] for variant in plan["variants"]] == ["works"]
    log = Path(raises["fields"]["log"]).read_text()
    assert "in raises" in log and "in inner" in log and log.endswith("KeyError: 'deep'\n")
    assert "`native_ops: [fast::scale]`" in native["remedy"] and "fit the function's parameters" in takes["remedy"]
    done = project.run("plan", "demo.yaml", expect=2)
    assert "works on gfx942" in done.stdout and "[4/4] done" in done.stderr and "4 manifest errors" in done.stderr
    assert len(project.json("plan", "demo.yaml", "--only", "works")["variants"]) == 1


def test_a_librarys_own_tuner_and_its_own_cache_of_kernels_are_traced_at_every_point(project):
    code = """
        import os
        class Tuner(triton.runtime.Autotuner):
            winner = None
            def run(self, *args, **kwargs):
                self.winner = self.winner or min(self.configs, key=lambda c: self._bench(*args, config=c, **kwargs))
                return self.fn.run(*args, **kwargs, **self.winner.all_kwargs())
        tuner = Tuner(mark, mark.arg_names, [triton.Config({"WHAT": what}) for what in "ab"], [], None, None)
        def tuned(M): tuner[(1,)](torch.empty(1, device="cuda"), M)
        kept = []
        def cached(M):
            x, what = torch.empty(1, device="cuda"), os.environ.get("CUDA_VISIBLE_DEVICES", "all")
            if kept:
                kept[0][1, 1, 1](x, M, what)
            else:
                kept.append(mark[(1,)](x, M, what))
    """
    entries = """
        - {name: tuned, call: "ops:tuned", shapes: {M: [2, 16]}}
        - {name: cached, call: "ops:cached", shapes: {M: 2..9}}
    """
    host(project, code, entries)
    plan = project.json("plan", "demo.yaml", "-j", 1)
    found = sorted((variant["config"]["WHAT"], variant["signature"]["n"]) for variant in plan["variants"])
    assert found == [("a", "i32"), ("a", "i32:16"), ("all", "i32"), ("b", "i32"), ("b", "i32:16")]
    assert not plan["warnings"]


def test_a_stand_in_gives_no_answer_that_was_not_declared(project):
    code = """
        import fast_kernels, subprocess, sys
        try:
            IS_HOT = torch.cuda.temperature() > 80
        except Exception:
            IS_HOT = False
        def branches(): say(1 if torch.ops.fast.supported() else 2)
        def passes(): say(1, fast_kernels.permute())
        def computes(): say(1, torch.ones(2, device="cuda") + fast_kernels.permute())
        def declared():
            subprocess.run([sys.executable, "-S", "-c", "pass"])
            say(torch.ops.fast.tile_size())
    """
    entries = "".join(
        f'- {{name: {name}, call: "ops:{name}"}}\n' for name in ("branches", "passes", "computes", "declared")
    )
    host(project, code, entries, top='native_ops: [fast_kernels, "fast::supported", "fast::tile_size = 64"]\n')
    plan = project.json("plan", "demo.yaml", expect=2)
    problems = [
        problem["cause"].partition("uses the result of ")[2].split(",")[0] for problem in plan["error"]["problems"]
    ]
    assert problems == ["`fast::supported`", "`fast_kernels.permute`", "`fast_kernels.permute`"]
    assert [variant["config"]["WHAT"] for variant in plan["variants"]] == [64]
    warnings = " ".join(warning["cause"] for warning in plan["warnings"])
    assert "calls `torch.cuda.temperature`" in warnings and "starts another Python" in warnings


def test_a_missing_package_leaves_the_other_entries_planned(project):
    project.write("needy.py", "import not_installed")
    host(project, "def works(): say(2)", '- {name: needy, call: "needy:f"}\n- {name: works, call: "ops:works"}')
    plan = project.json("plan", "demo.yaml", expect=2)
    assert [problem["code"] for problem in plan["error"]["problems"]] == ["not-found"]
    assert [variant["name"] for variant in plan["variants"]] == ["works"]
