"""`torch.cuda` and `torch.accelerator`, answered for the virtual GPU. A function that has no answer is refused."""

import collections
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from build_farm._patch import patch, private
from build_farm.trace.branches import BRANCHES
from build_farm.trace.gpu import generators, streams
from build_farm.trace.gpu.products import Facts, Gpu

# They change nothing that the virtual GPU has.
_NO_OPS = (
    *("synchronize", "empty_cache", "empty_host_cache", "ipc_collect", "set_sync_debug_mode", "_sleep"),
    *("reset_peak_memory_stats", "reset_accumulated_memory_stats", "reset_max_memory_allocated"),
    *("reset_max_memory_cached", "set_per_process_memory_fraction"),
)
# torch's own code for these calls only what we answer.
_DERIVED = (
    *("get_device_name", "get_device_capability", "get_gencode_flags", "set_device_idx", "current_device_idx"),
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved", "init"),
    *("get_rng_state", "get_rng_state_all", "set_rng_state", "set_rng_state_all", "manual_seed", "manual_seed_all"),
    *("seed", "seed_all", "initial_seed", "is_available", "current_accelerator"),
)


class _Properties:
    def __init__(self, facts: Facts) -> None:
        vars(self).update(facts)

    def __repr__(self) -> str:
        return f"_CudaDeviceProperties({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def __getattr__(self, name: str) -> Any:
        # Code that catches an AttributeError would fall back to a guess, which is right only if torch lacks the name.
        if name not in (
            "multi_processor_count",
            "L2_cache_size",
            "clock_rate",
            "memory_clock_rate",
            "memory_bus_width",
        ):
            raise AttributeError(f"'_CudaDeviceProperties' object has no attribute '{name}'")
        return Facts({})[name]


def install(gpu: Gpu) -> None:
    _describe_build(gpu)
    answers = _devices(gpu) | _memory(gpu) | _streams() | dict.fromkeys(_NO_OPS, lambda *args, **kwargs: None)
    for module in (torch.cuda, torch.accelerator):
        for name, value in list(vars(module).items()):
            is_function = inspect.isfunction(inspect.unwrap(value)) and value.__module__.startswith(module.__name__)
            if name in answers and (module, name) != (torch.accelerator, "is_available"):
                _replace(module, name, answers[name])
            elif is_function and not name.startswith("_") and name not in _DERIVED:
                _replace(module, name, _refusal(f"{module.__name__}.{name}"))
    torch.Stream, torch.Event = streams.Stream, streams.Event
    for name in ("current_device", "device_count", "is_initialized", "_lazy_call", "_lazy_init"):
        setattr(torch.cuda.random, name, answers[name])
    generators.install(gpu.count)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = torch.cuda.nvtx.mark = lambda *args: 0
    # Libraries call these themselves, for speed.
    native = private(torch, "_C")
    native._cuda_getDevice, native._cuda_getDeviceCount = answers["current_device"], answers["device_count"]
    native._cuda_getCurrentRawStream = lambda index: streams.current_stream(index).cuda_stream
    for name in ("_accelerator_getAccelerator", "_get_accelerator"):
        patch(native, name, lambda *args: torch.device("cuda"))
    private(torch, "get_device_module.cache_clear")()
    patch(native, "_accelerator_setAllocatorSettings", lambda settings: None)


def _describe_build(gpu: Gpu) -> None:
    """Answer as a build of torch for this GPU does."""
    major, minor = [*gpu.runtime_version.split("."), "0"][:2]
    build = f"rocm{major}.{minor}" if gpu.is_amd else f"cu{major}{minor}"
    torch.version.__version__ = f"{torch.__version__.partition('+')[0]}+{build}"
    torch.__version__ = type(torch.__version__)(torch.version.__version__)
    torch.version.hip, torch.version.cuda = (gpu.runtime_version, None) if gpu.is_amd else (None, gpu.runtime_version)
    torch.version.rocm = torch.version.hip
    backends = torch.backends
    patch(backends.cuda, "is_built", lambda: True)
    patch(backends.cuda, "is_flash_attention_available", lambda: True)
    patch(backends.cudnn, "is_available", lambda: True)
    patch(backends.cudnn, "version", lambda: BRANCHES.warn("asks for cuDNN's version, and is told None"))
    for name in ("can_use_flash_attention", "can_use_efficient_attention", "can_use_cudnn_attention"):
        patch(backends.cuda, name, _refusal(f"torch.backends.cuda.{name}"))


def _replace(module: Any, name: str, answer: Any) -> None:
    """Replace a name in the module that defines it too, whose other functions call it there."""
    original = patch(module, name, answer)
    home = sys.modules.get(getattr(original, "__module__", ""))
    if home and home.__name__.startswith(module.__name__) and getattr(home, name, None) is original:
        setattr(home, name, answer)


def _refusal(name: str) -> Callable[..., NoReturn]:
    return lambda *args, **kwargs: BRANCHES.refuse(f"calls `{name}`, which needs a real GPU", "record on a real GPU")


def _devices(gpu: Gpu) -> dict[str, Any]:
    def index_of(device: Any) -> int:
        index = device if isinstance(device, int | None) else torch.device(device).index
        if index is not None and index >= gpu.count:
            raise AssertionError(f"Invalid device id: the virtual machine has {gpu.count}. Set `device_count`.")
        initialize()
        return gpu.current.index if index is None else index

    def initialize() -> None:
        gpu.is_initialized = True

    def exchange(device: Any) -> int:
        before, index = gpu.current.index, index_of(device)
        gpu.current.index = before if index < 0 else index
        return before

    class Device:
        def __init__(self, device: Any) -> None:
            self.idx = index_of(device)

        def __enter__(self) -> None:
            self._before = exchange(self.idx)

        def __exit__(self, *error: object) -> None:
            exchange(self._before)

    properties = functools.cache(lambda index: _Properties(gpu.torch_properties(index)))
    return {
        **dict.fromkeys(("is_available", "is_bf16_supported", "_is_compiled"), lambda *args, **kwargs: True),
        **dict.fromkeys(("device_count", "_device_count_nvml", "_device_count_amdsmi"), lambda: gpu.count),
        **dict.fromkeys(("current_device", "current_device_index"), lambda: index_of(None)),
        **dict.fromkeys(("set_device", "set_device_index"), lambda device: (exchange(device), None)[1]),
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), exchange),
        **dict.fromkeys(("device", "device_index"), Device),
        "device_of": lambda tensor: Device(tensor.get_device()),
        "is_tf32_supported": lambda: gpu.target.name.startswith(("sm_", "gfx94", "gfx95")),
        "is_initialized": lambda: gpu.is_initialized,
        "_lazy_init": initialize,
        "_lazy_call": lambda call, **kwargs: call(),
        "get_device_properties": lambda device=None: properties(index_of(device)),
        "get_arch_list": lambda: [gpu.target.name],
    }


def _memory(gpu: Gpu) -> dict[str, Any]:
    def statistics(device: Any = None) -> dict[str, int]:
        gpu.free_memory()
        return collections.defaultdict(int)

    return {
        **dict.fromkeys(("mem_get_info", "get_memory_info"), lambda device=None: (gpu.free_memory(), gpu.memory_bytes)),
        "memory_stats": statistics,
        "get_allocator_backend": lambda: "native",
        "get_per_process_memory_fraction": lambda device=None: 1.0,
        "get_sync_debug_mode": lambda: 0,
        "MemPool": streams.MemoryPool,
        "use_mem_pool": lambda *args, **kwargs: contextlib.nullcontext(),
    }


def _streams() -> dict[str, Any]:
    return {
        "Stream": streams.Stream,
        "ExternalStream": streams.ExternalStream,
        "get_stream_from_external": streams.ExternalStream,
        "Event": streams.Event,
        **dict.fromkeys(("stream", "StreamContext"), streams.using),
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "set_stream": streams.set_stream,
        **dict.fromkeys(("CUDAGraph", "Graph"), streams.Graph),
        "graph": streams.capturing,
        "graph_pool_handle": streams.new_pool,
        "is_current_stream_capturing": streams.is_capturing,
        "make_graphed_callables": lambda callables, *args, **kwargs: callables,
    }
