"""Host code gets the target's answer, an error, or a listed warning: never the builder's own answer."""

import json
import sys
import textwrap

import pytest
from msgspec.structs import replace

from build_farm.model.targets import TARGETS
from build_farm.trace.gpu.products import Gpu
from tests.support.project import Project

pytestmark = pytest.mark.triton

# One program for each vendor answers every question, since each start imports torch.
QUESTIONS = """
import copy, ctypes, io, json, os, subprocess, threading
import torch, triton, triton.language as tl
answers = {"initialized at first": torch.cuda.is_initialized()}

@triton.jit
def fill(source, out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.load(source + tl.arange(0, N)))

def ask(question):
    try: answers[question.__name__] = question()
    except Exception as error: answers[question.__name__] = f"{type(error).__name__}: {error}"

def gpu(*values, **options): return torch.tensor(values, device="cuda", **options)
def shell(command): return subprocess.run(command, shell=True, capture_output=True, text=True).stdout

@ask
def properties():
    found = torch.cuda.get_device_properties(torch.accelerator.current_device_index())
    sizes = found.total_memory >> 30, found.L2_cache_size >> 20, found.warp_size
    return found.name, *sizes, torch.cuda.get_device_capability()
@ask
def versions(): return torch.version.hip, torch.version.cuda, torch.__version__.partition("+")[2]
@ask
def back_ends():
    drivers = [name for name, backend in triton.backends.backends.items() if backend.driver.is_active()]
    return drivers, torch.get_device_module().__name__, torch.backends.cudnn.is_available()
@ask
def addresses():
    first, second = gpu(1, 2), gpu(1, 2)
    starts = [tensor.untyped_storage().data_ptr() for tensor in (first, first[1:], second)]
    return starts[0] == starts[1] == first.data_ptr(), starts[0] == starts[2]
@ask
def collectives():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist, total, gathered = torch.distributed, gpu(3), [None]
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(total)
    dist.barrier()
    dist.all_gather_object(gathered, "mine")
    found = dist.is_nccl_available(), dist.get_backend(), gathered, total.item()  # reduced
    dist.destroy_process_group()
    return found
@ask
def has_triton(): return __import__("torch.utils._triton").utils._triton.has_triton()
@ask
def devices():
    with torch.accelerator.device_index(1):
        second = torch.ones(2, device="cuda")
    first, nowhere = second.to("cuda:0"), torch.nn.Linear(2, 2, device="meta")
    tensors = second + 1, torch.empty_like(second), second.new_zeros(1), first, nowhere.weight * 2
    places = [str(t.device) for t in tensors]
    return torch.cuda.device_count(), places, str(nowhere.to_empty(device="cuda").weight.device)
@ask
def amdsmi():
    import amdsmi
    amdsmi.amdsmi_init()
    handles = amdsmi.amdsmi_get_processor_handles()
    return len(handles), amdsmi.amdsmi_get_gpu_asic_info(handles[0])["target_graphics_version"]
@ask
def pynvml():
    from vendored import pynvml
    pynvml.nvmlInit()
    capability = pynvml.nvmlDeviceGetCudaComputeCapability(pynvml.nvmlDeviceGetHandleByIndex(1))
    return pynvml.nvmlDeviceGetCount(), capability, pynvml.NVML_UUID_LEN
@ask
def tools():
    amd = shell("rocminfo | grep -m1 'Compute Unit'; hipconfig --version").split()
    return amd, shell("nvidia-smi --query-gpu=index,memory.total --format=csv,noheader,nounits").splitlines()
@ask
def driver(): return ctypes.CDLL("libamdhip64.so" if torch.version.hip else "libcuda.so.1")
@ask
def needs_hardware(): return torch.cuda.temperature()
@ask
def generators():
    generator = torch.Generator("cuda").manual_seed(3)
    torch.manual_seed(5)
    host = torch.get_rng_state()
    drawn = torch.randint(5, 9, (3,), device="cuda")
    with torch.random.fork_rng():
        torch.randn(4, device="cuda", generator=generator)
    same = torch.equal(host, torch.get_rng_state())
    in_range = 5 <= drawn.min().item()  # drawn
    return generator.device.type, isinstance(generator, torch.Generator), torch.cuda.initial_seed(), same, in_range
@ask
def streams():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        inside = torch.cuda.current_stream() == side
        event = side.record_event()
    torch.cuda.current_stream().wait_event(event)
    return inside, torch.cuda.current_stream() == torch.cuda.default_stream(), event.query()
@ask
def graphs():
    steps, graph = gpu(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        capturing = torch.cuda.is_current_stream_capturing()
        steps += 1
    before = steps.item()
    graph.replay()
    steps.item()  # replayed
    return capturing, before
@ask
def autocast():
    layer, x = torch.nn.Linear(4, 4).cuda(), torch.ones(2, 4, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        y = layer(x)
        results = y, x @ x.T, y.softmax(-1), y.exp(), y + y, torch.ones(2, 2) @ torch.ones(2, 2)
    y.sum().backward()
    return [str(t.dtype)[6:] for t in (*results, layer(x), layer.weight.grad)]
@ask
def compiled():
    kernel = fill.warmup(torch.float32, torch.float32, 64, grid=(1,))
    kernel._init_handles()
    return 0 < kernel.n_regs < 64, kernel.n_spills, kernel.metadata.num_warps, "tt.store" in kernel.asm["ttir"]
@ask
def known():
    lengths = torch.as_tensor([3, 1, 2]).pin_memory().to("cuda", non_blocking=True)
    starts = torch.zeros(4, dtype=torch.int32, device="cuda")
    starts[1:] = lengths.cumsum(0)
    buffer = torch.empty(100, dtype=torch.int64, device="cuda")
    buffer[:3].copy_(lengths)
    rows = torch.empty(3, 2**20, device="cuda")[lengths > 1]
    torch.save(lengths.cpu(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cuda")
    values = starts, buffer[:3], torch.arange(3, device="cuda").repeat_interleave(lengths), copy.deepcopy(loaded)
    gathered = torch.tensor([starts[1], starts[3]]).tolist()
    return [t.tolist() for t in values], len(rows), f"{gpu(0.25).sum():.1f}", gathered
@ask
def after_a_launch():
    source, out = gpu(1, 2), gpu(7, 7)
    fill[(1,)](source, out, 2)
    read = source.tolist()
    return read, (out + 1).tolist()  # written
@ask
def unknown():
    huge = torch.randn(2**20, 2**20, device="cuda")
    return bool(torch.isfinite(huge @ huge).all()), huge[0, 0].item()  # unknown
@ask
def tied_weights():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    model.cuda()
    return model[1].weight is weight, weight.is_cuda
@ask
def declared():
    from vendored.native.jit import load
    out = gpu(1)
    torch.ops.fast.scale(out, 2)
    torch.ops.fast.typed(gpu(1))
    out.item()  # native
    load("module.cu").scale(built := gpu(1))
    built.item()  # built on demand
    fast = torch.ops.fast
    return hasattr(fast, "other"), fast.supported(90), str(fast.view(torch.ones(2)).device)
@ask
def no_result(): return bool(torch.ops.fast.scale())
@ask
def unloadable(): import vendored.broken
@ask
def undeclared(): torch.ops.fast.other()
@ask
def compiles(): return torch.compile(lambda x: x + 1)(gpu(1)).item()
print(json.dumps(answers))
"""
NATIVE = [
    "vendored.native",
    "fast::scale",
    "fast::typed(Tensor(a!) x) -> ()",
    "fast::supported = true",
    "fast::view=empty_like",
]
OPTIONS = {
    "gfx950": ["--runtime-version", "7.2.1", "--compute-units", "128"],
    "sm_90": ["--memory-gib", "94", "--device-name", "NVIDIA H100 NVL"],
}


class Run:
    def __init__(self, folder, target):
        project = Project(folder)
        project.write("vendored/pynvml.py", "NVML_UUID_LEN = 16\ndef nvmlInit(): raise SystemExit('the real one')")
        project.write("vendored/broken.so", "It needs libcuda.")
        options = [*OPTIONS[target], "--device-count", 2, *(word for name in NATIVE for word in ("--native-op", name))]
        script = project.write("questions.py", QUESTIONS)
        done = project.run("record", "--to", "seen.jsonl", "--target", target, *options, "--", sys.executable, script)
        self.answers = json.loads(done.stdout)
        self.limits = [
            line.strip().split(" ", 1) for line in done.stderr.splitlines() if line.startswith("  questions")
        ]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return [Run(tmp_path_factory.mktemp(target), target) for target in OPTIONS]


def line_of(text):
    lines = textwrap.dedent(QUESTIONS).split("\n")
    return f"questions.py:{next(number for number, line in enumerate(lines, 1) if text in line)}"


def test_each_vendor_answers_for_its_own_gpus(runs):
    amd, nvidia = (run.answers for run in runs)
    assert amd["properties"] == ["AMD Instinct MI355X", 288, 4, 64, [9, 5]]
    assert nvidia["properties"] == ["NVIDIA H100 NVL", 94, 50, 32, [9, 0]]
    assert (amd["versions"], nvidia["versions"]) == (["7.2.1", None, "rocm7.2"], [None, "12.8", "cu128"])
    assert (amd["back_ends"], nvidia["back_ends"]) == ([["amd"], "torch.cuda", True], [["nvidia"], "torch.cuda", True])
    assert (amd["amdsmi"], nvidia["pynvml"]) == ([2, "gfx950"], [2, [9, 0], 16])
    assert amd["pynvml"].startswith("NVMLError") and nvidia["amdsmi"].startswith("ModuleNotFoundError")
    assert (amd["tools"], nvidia["tools"]) == (
        [["Compute", "Unit:", "128", "7.2.1"], []],
        [[], ["0, 96256", "1, 96256"]],
    )


def test_torch_behaves_as_on_a_gpu_and_known_values_stay_known(runs):
    expected = {
        "initialized at first": False,
        "has_triton": True,
        "devices": [2, ["cuda:1", "cuda:1", "cuda:1", "cuda:0", "meta"], "cuda:0"],
        "generators": ["cuda", True, 5, True, True],
        "streams": [True, True, True],
        "graphs": [True, 0],
        "autocast": ["bfloat16", "bfloat16", "float32", "float32", "bfloat16", "float32", "float32", "float32"],
        "compiled": [True, 0, 4, True],
        "known": [[[0, 3, 4, 6], [3, 1, 2], [0, 0, 0, 1, 2, 2], [3, 1, 2]], 2, "0.2", [3, 6]],
        "after_a_launch": [[1, 2], [8, 8]],
        "unknown": [True, 0.0],
        "tied_weights": [True, True],
        "addresses": [True, False],
        "collectives": [True, "nccl", ["mine"], 3],
        "declared": [False, True, "cuda:0"],
        "compiles": 2,
    }
    for run in runs:
        assert {name: run.answers[name] for name in expected} == expected
        assert "`--native-op fast::other`" in run.answers["undeclared"]
        assert "as in `fast::scale = true`" in run.answers["no_result"]
        assert "`--native-op vendored.broken`" in run.answers["unloadable"]


def test_exactly_the_guesses_and_unanswered_questions_are_listed(runs):
    marks = ("# drawn", "# replayed", "# written", "# unknown", "# native", "# built on demand", "# reduced")
    guesses = dict.fromkeys(marks, "reads values")
    others = {"def driver": "loads lib", "def needs_hardware": "calls `torc", "def compiles": "calls code u"}
    others |= {"def no_result": "uses the result of `fast::scale`", "def unloadable": "imports `vendored.broken`"}
    for run in runs:
        listed = dict(run.limits)
        assert listed.keys() == set(map(line_of, guesses | others))
        assert all(listed[line_of(text)].startswith(cause) for text, cause in (guesses | others).items())
        assert run.answers["driver"].startswith("OSError") and "real GPU" in run.answers["needs_hardware"]


def test_the_runtimes_version_is_that_of_a_torch_built_for_the_vendor(project, monkeypatch):
    project.write("torch/__init__.py", "")
    project.write("torch/version.py", "cuda: Optional[str] = '13.0'\nhip: Optional[str] = None\n")
    monkeypatch.syspath_prepend(project.folder)
    targets = [TARGETS["sm_90"], TARGETS["gfx942"], replace(TARGETS["sm_90"], runtime_version="12.4")]
    assert [Gpu(target).runtime_version for target in targets] == ["13.0", "7.0.0", "12.4"]
