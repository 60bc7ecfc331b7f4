"""Building recordings of torch.compile. The example's is from a real GPU."""

import hashlib
import json
import shutil

import pytest

from tests.support.project import REPOSITORY

REPLAY = """
import importlib, json, build_farm, triton
from tensors import Tensor

for line in (line for line in map(json.loads, open("recorded.jsonl")) if "config" in line):
    file, name = line["kernel"].split(":")
    kernel = getattr(importlib.import_module(file.removesuffix(".py").replace("/", ".")), name)
    constants = {name: value for name, value in line["config"].items() if name in kernel.arg_names}
    types = [line["signature"].get(name, "constexpr") for name in kernel.arg_names]
    signature = {name: type_.removesuffix(":16") for name, type_ in zip(kernel.arg_names, types)}
    aligned = {(at,): [["tt.divisibility", 16]] for at, type_ in enumerate(types) if type_.endswith(":16")}
    options = {name: value for name, value in line["config"].items() if name not in constants}
    compiled = triton.compile(triton.compiler.ASTSource(kernel, signature, constants, aligned), options=options)
    compiled[(1, 1, 1)](*(Tensor() if type_.startswith("*") else 16 for type_ in types))
print(build_farm.counts().hits)
"""


@pytest.mark.triton
def test_the_examples_recording_is_built_and_each_of_its_compiles_is_served(project, cuda):
    shutil.copytree(REPOSITORY / "manifests/torch_compile", project.folder, dirs_exist_ok=True)
    shutil.copy(REPOSITORY / "tests/support/tensors.py", project.folder)
    report = project.json("build", "model.yaml")
    assert not report["warnings"]
    assert project.served(REPLAY, "--exact", refs=["model"]).stdout == "4\n"
    assert {launch["digest"] for launch in cuda.launches()} == {variant["digest"] for variant in report["variants"]}


def test_host_code_that_is_missing_or_changed_is_an_error_unless_it_is_left_out(built):
    def line(name, content):
        path = f"recorded_host_code/{hashlib.sha256(content).hexdigest()}"
        fields = {"format": 2, "kernel": "inductor", "target": "gfx942", "host_file": name, "content": path}
        return json.dumps(fields) + "\n", built.folder / path

    text, file = line("fxgraph/key/guards", b"an entry")
    variant = {"kernel": "ops:scale", "signature": {"x": "*fp32:small", "n": "i32"}, "config": {"BLOCK": 8}}
    built.write("seen", text + json.dumps({"format": 1, "target": "gfx942"} | variant))
    built.manifest("- {name: seen, recording: seen, generalize: false}")
    assert "1: cannot read " in built.problems()[0]
    built.write(file, "an entry\r\n")
    assert "has changed since it was recorded | restore recorded_host_code/" in built.problems()[0]
    file.write_bytes(b"an entry")
    assert len(built.json("plan", "demo.yaml")["variants"]) == 2
    file.unlink()
    built.edit("demo.yaml", "generalize", "host_code: false, generalize")
    assert len(built.json("plan", "demo.yaml")["variants"]) == 1
    built.write("seen", line("../outside", b"")[0])
    built.edit("demo.yaml", "host_code: false, ", "")
    assert "names a file outside its folder" in built.problems()[0]
