import errno
import fcntl
import json
import sys
import zipfile
from concurrent.futures import ProcessPoolExecutor

import pytest

from build_farm.model.recording import Line
from build_farm.serving.recorder import Recorder

LINE = (
    '{"format": 1, "kernel": "ops:scale", "target": "%s", "signature": {"x": "%s", "n": 1}, "config": {"BLOCK": 8}}\n'
)


@pytest.mark.triton
def test_it_follows_children_survives_a_kill_and_lists_what_cannot_be_served(library):
    program = """
        import enum, os, subprocess, sys, triton, triton.language as tl, ops
        from fake import Tensor

        def make():
            KIND = tl.constexpr(enum.IntEnum("Kind", "A").A)
            @triton.jit
            def inner(x):
                tl.store(x, 1 if KIND == 1 else 2)
            return inner

        if __name__ == "__main__":
            subprocess.run([sys.executable, "-c", "import ops, fake; ops.reads[(1,)](fake.Tensor())"])
            ops.absent[(1,)](Tensor())
            make()[(1,)](Tensor())
            triton.compile(triton.compiler.ASTSource(ops.scale, {"x": "*fp32", "n": "i32"}, {"BLOCK": 8}))
            os.kill(os.getpid(), 9)
    """
    command = ["--", sys.executable, library.write("serve.py", program)]
    env = {"TRITON_CACHE_DIR": str(library.folder / "cache")}
    said = library.run("record", "--to", "seen", *command, env=env, expect=128 + 9).stderr
    assert "seen holds 3 variants" in said and "serve:inner: it is made at run time" in said
    lines = (library.folder / "seen").read_text().splitlines()
    assert [json.loads(line)["kernel"] for line in lines] == ["ops:absent", "ops:reads", "serve:inner", "ops:scale"]
    library.manifest("- {name: seen, recording: seen, generalize: false}")
    report = library.build()
    assert len(report["variants"]) == 3
    assert [warning["remedy"] for warning in report["warnings"]] == ["run with `--allow serve`"]


def add_many(path, writer):
    recorder = Recorder(path)
    for number in range(40):
        recorder.add([Line(1, "m:k", "sm_90", {}, {"N": number * 4 + writer}), Line(1, "m:k", "sm_90", {}, {"N": 0})])
        recorder.add([Line(1, "m:k", "sm_90", when={"n": 1}, winner={"N": number})])
        if number % 10 == 9:
            recorder.sort()


def test_many_processes_keep_one_sorted_file(tmp_path):
    with ProcessPoolExecutor(4) as writers:
        list(writers.map(add_many, [str(tmp_path / "seen")] * 4, range(4)))
    lines = (tmp_path / "seen").read_text().splitlines()
    assert lines == sorted(set(lines)) and len(lines) == 160 + 1
    assert lines[-1].endswith('"winner": {"N": 39}}')


def test_a_line_is_appended_once_with_or_without_a_lock(tmp_path, monkeypatch):
    def no_lock(file, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    first, second, third = (Line(1, "m:k", "sm_90", {}, {"N": number}) for number in (3, 2, 1))
    (path := tmp_path / "seen").write_text(str(first))
    inode = path.stat().st_ino
    Recorder(str(path)).add([first, second])
    monkeypatch.setattr(fcntl, "flock", no_lock)
    (recorder := Recorder(str(path))).add([second, third])
    recorder.sort()
    assert (path.read_text(), path.stat().st_ino) == (f"{first}\n{second}\n{third}\n", inode)
    recorder.sort(is_alone=True)
    assert path.read_text() == f"{third}\n{second}\n{first}\n"


@pytest.mark.triton
def test_a_lost_line_fails_the_recording_though_the_program_succeeds(library):
    library.write("kept/seen", "")
    program = "import os, ops, fake; os.rename('kept', 'moved'); ops.reads[(1,)](fake.Tensor())"
    said = library.run("record", "--to", "kept/seen", "--", sys.executable, "-c", program, expect=1).stderr
    assert "this line is lost" in said and "kept/seen is incomplete" in said


@pytest.mark.triton
def test_a_kernel_is_built_however_its_module_was_loaded_or_packed(library):
    kernel = "import triton, triton.language as tl\n@triton.jit\ndef {}(x):\n    tl.store(x, 1)\n"
    library.write("hub/variant.py", kernel.format("renamed"))
    with zipfile.ZipFile(library.folder / "packed.zip", "w") as archive:
        archive.writestr("packed.py", kernel.format("zipped"))
    program = """
        import importlib.util, sys, fake
        spec = importlib.util.spec_from_file_location("_made_up_1a2b", "hub/variant.py")
        spec.loader.exec_module(module := sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
        module.renamed[(1,)](fake.Tensor())
        sys.path.append("packed.zip")
        __import__("packed").zipped[(1,)](fake.Tensor())
    """
    library.run("record", "--to", "seen", "--", sys.executable, library.write("serve.py", program))
    library.manifest("- {name: seen, recording: seen, generalize: false}")
    assert len(library.build()["variants"]) == 2
    library.served(program, "--exact")


def test_a_file_that_is_no_recording_is_left_alone(built):
    before = (built.folder / "ops.py").read_text()
    assert "is not a recording" in built.run("record", "--to", "ops.py", "--", "true", expect=2).stderr
    assert (built.folder / "ops.py").read_text() == before


def test_a_recording_describes_its_own_target(built):
    built.write("seen", "\ufeff# From staging.\r\n" + LINE % ("sm_90", "*fp32:16") * 2)

    def plan(entry, targets):
        built.manifest(entry, targets=targets, top="generalize: false\n")
        planned = built.json("plan", "demo.yaml")
        return [variant["target"] for variant in planned["variants"]], [w["cause"] for w in planned["warnings"]]

    targets, (warning,) = plan("- {name: seen, recording: seen}", "sm_90, gfx942")
    assert targets == ["sm_90"] and warning.startswith("nothing is built for gfx942")
    targets, (warning,) = plan("- {name: seen, recording: seen, targets: [gfx942]}", "gfx942")
    assert targets == ["gfx942"] * 2 and "was recorded on sm_90 and is used for gfx942" in warning


def test_a_bad_line_is_named_with_its_number(built):
    good = LINE % ("gfx942", "*fp32")
    built.write("seen", good + "<<<<<<< ours\n" + good.replace('"n"', '"m"') + good.replace(": 1,", ": 3,"))
    built.manifest("- {name: seen, recording: seen}\n- {name: lost, recording: nowhere}")
    problems = "\n".join(built.problems())
    assert "7: the recording nowhere cannot be read" in problems and "delete its markers" in problems
    assert "3: unknown key `m`" in problems and "4: recording format 3 is newer" in problems
