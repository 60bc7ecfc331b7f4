"""Seeded walks over calls. Each call is made with launch plans and by the matcher alone, and must do the same.

Run in the project of tests/runtime/test_plans.py, on a driver stand-in. It prints how many launches a plan made.
"""

import ctypes
import math
import os
import random
import struct
from pathlib import Path
from types import SimpleNamespace

import ops
import torch
import triton
import triton.language as tl

import build_farm
from build_farm.runtime import launcher, plans, raw_launcher

LOG = Path(os.environ["STAND_IN_DIR"], "calls")
CODES = {torch.float32: 0x12002, torch.float16: 0x11002, torch.bfloat16: 0x11004}
EVERY, GENERAL = [], []


class Tensor:
    is_cuda = True

    def __init__(self, address=0x10000, dtype=torch.float32, size=64, shape=(), strides=(), index=0):
        self.address, self.dtype, self.size, self.shape, self.strides = address, dtype, size, shape, strides
        self.device = torch.device("cuda", index)

    def data_ptr(self):
        return self.address

    def ptr_range(self):
        return self.size

    def stride(self):
        return self.strides

    def new_empty(self, size, dtype):
        return Tensor(0x900000, dtype, shape=tuple(size), strides=(size[1], 1))

    def __repr__(self):
        return str((self.address, self.dtype, self.size, self.shape))


class Described(Tensor):
    """It also answers through DLPack's C exchange API, as torch's tensors do."""

    @staticmethod
    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    def describe(tensor, to):
        tensor.kept = [(ctypes.c_int64 * 2)(*items) for items in (tensor.shape, tensor.strides)]
        place = (2 if tensor.is_cuda else 1, tensor.device.index, len(tensor.shape))
        data = struct.pack(
            "Q4iQQQ", tensor.address, *place, CODES[tensor.dtype], *map(ctypes.addressof, tensor.kept), 0
        )
        ctypes.memmove(to, data, len(data))
        return 0

    table = (ctypes.c_void_p * 7)(1, 0, 0, 0, 0, ctypes.cast(describe.__func__, ctypes.c_void_p))
    name = ctypes.c_char_p(b"dlpack_exchange_api")
    ctypes.pythonapi.PyCapsule_New.restype = ctypes.py_object
    __dlpack_c_exchange_api__ = ctypes.pythonapi.PyCapsule_New(table, name, None)


class OnHost(Tensor):
    is_cuda = False


POINTERS = [Tensor(), Tensor(2**40), Tensor(0x10004), Tensor(size=2**31 - 1), Tensor(size=2**31), OnHost(), None, 2**40]
POINTERS += [Tensor(dtype=torch.float16), Tensor(0), SimpleNamespace(data_ptr=lambda: 32, dtype=torch.float32)]
POINTERS += [Described(address, shape=(4,)) for address in (0x10000, 0x10004, 0x20000)]
POINTERS[-1].is_cuda = False
POINTERS += [Described(dtype=torch.float16, shape=(4,))]
INTEGERS = [32, 48, 17, 2, 1, 0, -1, -16, 127, 128, 2**31 - 16, 2**31, 2**31 + 16, -(2**31) - 16, 2**63, True, 32.0]
FLOATS = [0.5, 1.5, 2.0, 3.0, 2, 0.0, -0.0, 1e300, math.inf, math.nan, None, 2**24 + 1]
GRIDS = [(2,), (3, 2), (1, 2, 3), [4], (0,), (-1,), (1.0,), (2**32,), (1, 70000), (), (1,) * 4]
GRIDS += [lambda meta: (len(meta), abs(meta["n"]) % 5 + 1), lambda meta: (meta["BLOCK"],), lambda meta: 1 // 0]
STREAMS = [..., 7, 0, None, -1]


def watch():
    def noting(original, note):
        return lambda self, *args, **kwargs: note(self) or original(self, *args, **kwargs)

    plans.is_due.__code__ = (lambda launches: True).__code__
    plans.Plans.__init__ = noting(plans.Plans.__init__, EVERY.append)
    for kind in (launcher.Launcher, raw_launcher.RawLauncher):
        kind.__call__ = noting(kind.__call__, GENERAL.append)


def outcome(call):
    LOG.write_text("")
    before = build_farm.counts()
    try:
        result = call()
    except Exception as error:
        result = f"{type(error)} {error}"
    after = build_farm.counts()
    counted = [getattr(after, name) - getattr(before, name) for name in after.__struct_fields__]
    return (
        repr(getattr(result, "hash", result)),
        counted,
        [line for line in LOG.read_text().splitlines() if '"launch"' in line],
    )


def without_plans(call):
    kept, add = [item.executor.plans for item in EVERY], plans.Plans.add
    plans.Plans.add = lambda self, plan: None
    for item in EVERY:
        item.executor.plans = ()
    try:
        return outcome(call)
    finally:
        plans.Plans.add = add
        for item, old in zip(EVERY, kept, strict=False):
            item.executor.plans = old


def walk(name, launch, choices, steps=500):
    """Change one choice at a time, and undo each change that launches nothing. `...` leaves a keyword out."""
    chosen, dice, planned = {key: values[0] for key, values in choices.items()}, random.Random(name), 0
    for _ in range(steps):
        key = dice.choice(list(choices))
        before, chosen[key] = chosen[key], dice.choice([choices[key][0], *choices[key]])

        def call():
            return launch(**{key: value for key, value in chosen.items() if value is not ...})

        expected = without_plans(call)
        for _ in range(2):
            GENERAL.clear()
            assert outcome(call) == expected, (name, chosen, expected, outcome(call))
            planned += bool(expected[2]) and not GENERAL
        if not expected[2]:
            chosen[key] = before
    print(name, planned)


def positional(kernel):
    """Pass the first `count` of x, n and value by position."""

    def launch(grid, count, **named):
        return kernel[grid](*(named.pop(name) for name in ("x", "n", "value")[:count]), **named)

    return launch


def served(gain, setting, hook, enter, kernel, **named):
    ops.GAIN = gain
    if os.environ.get("TRITON_F32_DEFAULT", "") != setting:
        os.environ["TRITON_F32_DEFAULT"] = setting
    ops.fill.pre_run_hooks[:] = hook
    triton.knobs.runtime.launch_enter_hook.calls[:] = enter
    return positional(kernel)(**named)


def refuse(*arguments, **named):
    raise LookupError


def matrix(rows, address=0x10000, columns=64, stride=64, dtype=torch.float32, index=0):
    return Described(address, dtype, shape=(rows, columns), strides=(stride, 1), index=index)


def vector(address, size=64):
    return Tensor(address, shape=(size,), strides=(1,))


if __name__ == "__main__":
    watch()
    release = build_farm.open_release("demo")
    launch = {"grid": GRIDS, "count": [3, 1, 0], "x": POINTERS, "n": INTEGERS, "value": FLOATS}
    loader = launch | {"grid": [*GRIDS, 3], "stream": STREAMS}
    walk("loader", positional(release.kernel("fill", BLOCK=8, AS=tl.float16)), loader | {"BLOCK": [..., 8, 8.0, 16]})
    walk(
        "c++",
        positional(release.kernel("axpy")),
        loader | {"block": [..., 32, (2, 2), 0], "dynamic_lds_bytes": [..., 64]},
    )

    half = {"dtype": torch.bfloat16}
    op = {
        "x": [
            matrix(4),
            matrix(4, 0x20000),
            matrix(3),
            matrix(4, 0x10004),
            matrix(4, stride=80),
            matrix(4, index=1),
            matrix(4, dtype=torch.float16),
        ],
        "gain": [vector(0x30000), vector(0), vector(0x30000, 128), None],
        "alpha": [*FLOATS, "1"],
        "bias": [..., None, vector(0x40004), vector(0x50000)],
        "out": [matrix(4, 0x50000, **half), ..., ..., None, matrix(4, 0x10400, **half), matrix(4, 0x103F0, **half)],
        "dtype": [..., torch.bfloat16, torch.float16],
    }
    affine = release.op("affine")
    walk("op", lambda x, gain, **named: affine(x, gain, **named), op)

    build_farm.activate("demo")
    state = {
        "gain": [ops.GAIN, tl.constexpr(3)],
        "setting": ["", "ieee"],
        "hook": [[], [refuse]],
        "enter": [[], [refuse]],
    }
    constants = {"BLOCK": [8, 16, 8.0, True], "AS": [tl.float16, tl.float32, ...], "num_warps": [..., 4, 2]}
    walk("served", served, launch | state | constants | {"kernel": [ops.fill]}, steps=900)
    decorated = {"kernel": [ops.tuned], "AS": constants["AS"]}
    walk("tuned", served, launch | state | decorated | {"n": [32, 48, 17, 1]}, steps=200)
