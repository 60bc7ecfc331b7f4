"""Where Inductor's kernels are compiled, and with what launcher a served one starts."""

import importlib
import os
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from build_farm._atomic import write_atomically
from build_farm._patch import patch, private
from build_farm.serving.session import SESSION
from build_farm.toolchains.common.import_hooks import when_imported
from build_farm.toolchains.inductor import compat
from build_farm.toolchains.inductor.serve.policy import is_refused

_IN_THIS_PROCESS = ContextVar("in this process", default=False)


def patch_scheduling(async_compile: Any) -> None:
    """Keep served kernels out of the compile workers. A strict policy starts no workers at all."""

    def compile_threads() -> Any:
        return 1 if _IN_THIS_PROCESS.get() or is_refused() else get_compile_threads()

    def triton(self: Any, kernel_name: str, *args: Any, **kwargs: Any) -> Any:
        compat.use_torchs_tools()
        token = _IN_THIS_PROCESS.set(any(ref.name == kernel_name for c in SESSION.catalogs for ref in c.root.shards))
        try:
            return compile_kernel(self, kernel_name, *args, **kwargs)
        finally:
            _IN_THIS_PROCESS.reset(token)

    def backend_hash() -> Any:
        """Avoid `ptxas --version`. The hash only keys the remote cache of winners, which pinned ones do not use."""
        return "served" if is_refused() else hash_with_backend()

    get_compile_threads = patch(async_compile, "get_compile_threads", compile_threads)
    compile_kernel = patch(private(async_compile, "AsyncCompile"), "triton", triton)
    hash_with_backend = patch(importlib.import_module("torch.utils._triton"), "triton_hash_with_backend", backend_hash)


def patch_tuner(heuristics: Any) -> None:
    when_imported("triton", lambda: _patch_tuner(heuristics))  # torch imports this module even with no Triton.


def _patch_tuner(heuristics: Any) -> None:
    from build_farm.toolchains.inductor.serve import winners
    from build_farm.toolchains.triton.serve.compiled_kernel import ServedKernel

    def can_statically_launch(kernel: Any, inductor_meta: Any, triton_meta: Any, *args: Any) -> Any:
        if isinstance(kernel, ServedKernel):
            _write_for_static_launcher(kernel, triton_meta)
        return original(kernel, inductor_meta, triton_meta, *args)

    winners.install(heuristics)
    result = private(heuristics, "StaticTritonCompileResult")
    original = patch(result, "can_statically_launch", staticmethod(can_statically_launch))


def _write_for_static_launcher(kernel: Any, triton_meta: Any) -> None:
    """Put the verified code where torch's C++ launcher reads it. If there is none, torch uses the kernel's own."""
    extension = "hsaco" if triton_meta["device_type"] == "hip" else "cubin"
    path = compat.static_launcher_path(kernel, triton_meta.get("device", 0), extension)
    with suppress(OSError):  # Such as a name that is too long for a file.
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_atomically(path, kernel.kernel)
