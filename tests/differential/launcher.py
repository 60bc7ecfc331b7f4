"""Runs generated programs, each in a fork of its own: under Triton's JIT, or served from a release.

It reads a list of runs as JSON, and prints for each the digest of the code that was launched last, or the error.
"""

import functools
import gc
import hashlib
import importlib
import json
import os
import sys
import tempfile
import traceback
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from tests.support.stand_ins import Recorder
from tests.support.tensors import Tensor


def use_jit():
    """Let the JIT compile for gfx942 and stop short of the launch. Returns the list that it adds its kernels to."""
    target, kernels, run = GPUTarget("hip", "gfx942", 64), [], triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    triton.JITFunction.run = lambda *args, **kwargs: kernels.append(run(*args, **kwargs | {"warmup": True}))
    return kernels


def compiled(run, scratch):
    os.environ |= {"TRITON_CACHE_DIR": scratch, "TRITON_DISABLE_LINE_INFO": "1"}
    # AMD's back end imports torch for a test that our tensors never reach. The real one would slow every fork down.
    sys.modules["torch"] = SimpleNamespace(Tensor=type("Tensor", (), {}))
    kernels = use_jit()
    importlib.import_module(run["module"]).launch(Tensor())
    return "sha256:" + hashlib.sha256(kernels[-1].kernel).hexdigest()


def served(run, scratch):
    import build_farm

    os.environ["STAND_IN_DIR"] = scratch
    build_farm.activate(run["release"], run["store"], exact=True)
    module = importlib.import_module(run["module"])
    try:
        module.launch(Tensor())
        if run["live_edit"]:
            exec(run["live_edit"], vars(module))
            module.launch(Tensor())
    except build_farm.MissError as error:
        return f"refused: {error}"
    return Recorder(scratch).launches()[-1]["digest"]


def in_fork(function, run):
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as answer:
        if not (child := os.fork()):
            try:
                os.dup2(2, 1)
                os.environ |= run["variables"]
                sys.path.insert(0, run["folder"])
                answer.write(function(run, scratch))
            except Exception:
                answer.write(traceback.format_exc(limit=-1))
            finally:
                answer.flush()
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        answer.seek(0)
        return answer.read() or f"died with status {status}"


def run_all(function, runs, *modules):
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    return dict(zip(runs, map(functools.partial(in_fork, function), runs.values()), strict=True))


if __name__ == "__main__":
    runs = json.load(sys.stdin)
    triton.runtime.cache.triton_key()  # It hashes all of Triton, so do it once.
    # The JIT goes first, while none of our code is imported.
    by_jit = {key: run for key, run in runs.items() if "release" not in run}
    answers = run_all(compiled, by_jit, "triton.experimental.gluon.nvidia.hopper")
    by_us = {key: run for key, run in runs.items() if "release" in run}
    importlib.import_module("build_farm").activate  # noqa: B018
    answers |= run_all(served, by_us, "build_farm.toolchains.triton.serve.launch")
    json.dump(answers, sys.stdout)
