"""Run under TRITON_INTERPRET=1 on the HIP stand-in: call each example op, and interpret the launch that it made."""

import os
import sys

import example_ops
import torch

import build_farm
from build_farm import api
from tests.support.example_op_calls import ROWS, assert_right, example
from tests.support.stand_ins import Recorder

release, hip = build_farm.open_release("ops:t"), Recorder(os.environ["STAND_IN_DIR"])
variants = {v.built.digest: (s.kernel, v.specialization) for s in api.show("ops:t").shards for v in s.variants}


def interpret_last_launch(tensors):
    launch, slots = hip.launches()[-1], iter(hip.slots())
    kernel, specialization = variants[launch["digest"]]
    by_address, arguments = {tensor.data_ptr(): tensor for tensor in tensors}, []
    for argument in specialization.arguments:
        if isinstance(argument, str):
            number = int.from_bytes(next(slots), "little")
            arguments.append(by_address[number] if argument.startswith("*") else number)
        else:
            arguments.append(argument.value)
    getattr(example_ops, kernel.name)[tuple(launch["grid"])](*arguments)


for form in sys.argv[1:]:
    for M in ROWS:
        name, inputs, dtype, expected = example(form, M)
        if name == "gemm_a16w16":
            inputs["x"] = torch.cat([inputs["x"], inputs["x"] * torch.nan], dim=1).chunk(2, dim=1)[0]
        result = release.op(name)(**inputs, dtype=dtype).fill_(torch.nan)
        interpret_last_launch([*inputs.values(), result])
        assert_right(result, dtype, expected)
        print(form, M)
