"""Turns this process into one on a machine with the target's GPUs. It imports torch only after the program has."""

import functools
import importlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from build_farm._patch import patch
from build_farm.trace.branches import BRANCHES
from build_farm.trace.gpu import native_ops, smi, vendor_tools
from build_farm.trace.gpu.products import Gpu


def path_with_tools(gpu: Gpu, folder: Path) -> str:
    """Write the vendor's tools into `folder`, and return a PATH on which they come first."""
    vendor_tools.write_tools(gpu, folder)
    return os.pathsep.join([str(folder), os.environ.get("PATH", os.defpath)])


def emulate_machine(gpu: Gpu, tools: Path, declared: Collection[str]) -> None:
    """`tools` is the folder that `path_with_tools` filled. `declared` are the native modules and ops."""
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        if os.environ.get(name) == "":  # That hides this machine's GPUs, so only native code should see it.
            del os.environ[name]
            os.putenv(name, "")
    vendor_tools.watch(gpu, tools)
    smi.install(gpu)
    native_ops.replace_modules(declared)


def emulate_torch(gpu: Gpu, declared: Collection[str]) -> None:
    torch = importlib.import_module("torch")
    from build_farm.trace.gpu import collectives, torch_cuda
    from build_farm.trace.gpu.operators import autocast, dispatch_mode, known_values, tensors

    if BRANCHES.is_program:
        known_values.STATE.generator = torch.Generator().manual_seed(0)
    _warn_of_compiled_code(torch)
    torch_cuda.install(gpu)
    tensors.install(gpu)
    autocast.install()
    collectives.install()
    native_ops.define_ops(declared, torch, known_values.overwrite)
    dispatch_mode.install()


def _warn_of_compiled_code(torch: Any) -> None:
    def warn(*args: Any) -> None:
        BRANCHES.warn("calls code under torch.compile, whose kernels are made only on a real GPU")

    def compile_(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile_, **options)
        if options.get("disable"):
            return model
        if isinstance(model, torch.nn.Module):
            model.register_forward_pre_hook(warn)
            return original(model, **options)

        @functools.wraps(model)
        def eager(*args: Any, **kwargs: Any) -> Any:
            warn()
            return model(*args, **kwargs)

        return eager

    original = patch(torch, "compile", compile_)
