"""A job that crashes, hangs or is killed affects no other job, and a stopped build leaves a valid store."""

import json
import os
import pty
import signal

import psutil
import pytest

from tests.support.project import SCALE, SCALE_ENTRY, statuses, wait_for

pytestmark = [pytest.mark.triton, pytest.mark.slow]

# A constexpr_function runs inside the compile, so it can simulate a compiler that hangs or prints.
FAULTY = """
from triton.language import core

@triton.constexpr_function
def inject(fault):
    import os, subprocess, time
    if fault == "hang":
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        with open("pids.new", "w") as file:
            file.write(f"{os.getpid()} {child.pid}")
        os.rename("pids.new", "pids")
        while not os.path.exists("go"):
            time.sleep(0.05)
    if fault == "prints":
        print("error: printed by the kernel")
    return len(fault)

@triton.jit
def faulty(x, FAULT: tl.constexpr):
    tl.store(x, inject(FAULT))

@core.extern
def clock(_semantic=None):
    return core.extern_elementwise("", "", [], {(): ("llvm.amdgcn.s.memtime", tl.int64)}, False, _semantic=_semantic)

@triton.jit
def timed(x, N: tl.constexpr):
    if N >= 14:
        tl.store(x, clock())
    else:
        tl.store(x, N)
"""
HANG = '- {name: hang, kernel: "ops:faulty", signature: {x: "*i32:small"}, configs: {FAULT: hang}}\n'


@pytest.fixture
def faulty(project):
    project.kernels(SCALE + FAULTY)
    project.manifest(SCALE_ENTRY + HANG)
    return project


def wait_for_hang(project):
    """Wait until the compile hangs, and return its worker and the worker's child."""
    wait_for((project.folder / "pids").exists)
    return [psutil.Process(int(pid)) for pid in (project.folder / "pids").read_text().split()]


def have_exited(processes):
    return all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes)


def test_4_of_18_configs_abort_inside_llvm(faulty):
    entry = f'- {{name: timed, kernel: "ops:timed", signature: {{x: "*i64:small"}}, matrix: {{N: {list(range(18))}}}}}'
    faulty.manifest(entry, targets="gfx1250")
    done = faulty.run("build", "demo.yaml", "--json", expect=1)
    report = json.loads(done.stdout)
    failed = [v for v in report["variants"] if v["status"] == "failed"]
    assert [v["config"]["N"] for v in failed] == [14, 15, 16, 17]
    assert all(v["failure"]["kind"] == "crash" and "LLVM ERROR" in v["failure"]["message"] for v in failed)
    assert (report["releases"], report["compiled"]) == ({}, 18)
    assert done.stderr.count("== 4 failures, crash: LLVM ERROR: Cannot select") == 1
    assert done.stderr.count("demo.yaml:6  timed on gfx1250 crashes the compiler") == 4
    # The failures left nothing behind: the store holds the 14 objects that built, and no others.
    built = {v["digest"][7:] for v in report["variants"] if v["status"] == "built"}
    assert {path.name for path in (faulty.store / "staged").iterdir()} == built
    assert len(built) == 14


def test_a_compile_that_never_ends_is_killed_with_its_children(faulty):
    build = faulty.start("build", "demo.yaml", "--timeout", "5", "--json")
    processes = wait_for_hang(faulty)
    report = json.loads(build.communicate()[0])
    assert statuses(report) == {"scale": "built", "hang": "failed"}
    assert report["variants"][-1]["failure"]["kind"] == "timeout"
    assert have_exited(processes)


@pytest.mark.parametrize("generations", [0, 1, 2], ids=["worker", "template", "zygote"])
def test_a_job_runs_again_when_its_process_is_killed_from_outside(faulty, generations):
    build = faulty.start("build", "demo.yaml", "--json")
    worker, child = wait_for_hang(faulty)
    (faulty.folder / "pids").unlink()
    [worker, *worker.parents()][generations].kill()
    assert wait_for_hang(faulty)[0].pid != worker.pid
    (faulty.folder / "go").touch()
    assert statuses(json.loads(build.communicate()[0])) == {"scale": "built", "hang": "built"}
    if not have_exited([child]):  # With its zygote killed, no process of ours was left to end it.
        child.kill()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_build_leaves_no_process_and_keeps_finished_work(faulty, stop, tmp_path):
    (tmp_path / "scratch").mkdir()
    build = faulty.start("build", "demo.yaml", "-j", "2", env={"TMPDIR": str(tmp_path / "scratch")})
    wait_for_hang(faulty)
    wait_for(lambda: len(list(faulty.store.glob("cache/*/*"))) == 2)
    descendants = psutil.Process(build.pid).children(recursive=True)
    build.send_signal(stop)
    _, stderr = build.communicate()
    if stop != signal.SIGKILL:
        assert (build.returncode, "Traceback" in stderr, have_exited(descendants)) == (130, False, True)
    wait_for(lambda: have_exited(descendants) and not os.listdir(tmp_path / "scratch"))
    faulty.run("verify")
    (faulty.folder / "go").touch()
    assert statuses(faulty.build()) == {"scale": "cached", "hang": "built"}


def test_two_builds_share_a_store_and_one_is_killed(faulty):
    faulty.manifest(SCALE_ENTRY.replace("[64, 128]", "[32, 64, 128, 256]"), name="other", file="other.yaml")
    killed, other = faulty.start("build", "demo.yaml"), faulty.start("build", "other.yaml")
    wait_for_hang(faulty)
    killed.kill()
    killed.communicate()
    other.communicate()
    assert other.returncode == 0
    (faulty.folder / "go").touch()
    assert statuses(faulty.build())["scale"] == "cached"
    assert faulty.json("verify") == {"releases": 2, "objects": 5, "damage": []}


def test_a_kernels_output_is_not_taken_for_a_compiler_error(faulty):
    faulty.manifest(HANG.replace("hang", "prints"))
    assert statuses(faulty.build()) == {"prints": "built"}


def test_an_import_that_kills_its_process_hides_no_other_error(project):
    project.kernels(SCALE)
    project.write("fatal.py", "import os\nos.abort()")
    project.manifest('- {name: fatal, kernel: "fatal:kernel"}' + SCALE_ENTRY.replace("n: i32", "m: i32"))
    problems = project.problems()
    assert problems[0].startswith("6: importing `fatal:kernel` failed: the process was killed by SIGABRT")
    assert any("unknown argument `m`" in problem for problem in problems)


def test_a_terminal_gets_a_bar_and_a_log_gets_lines(project):
    project.kernels(SCALE)
    project.manifest(SCALE_ENTRY)
    screen, terminal = pty.openpty()
    build = project.start("build", "demo.yaml", stderr=terminal, env={"CI": "", "TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError), open(screen, "rb", buffering=0) as reader:
        while True:
            shown += reader.read(4096)
    build.communicate()
    assert b"compiling" in shown and b"ETA" in shown and b"\x1b[" in shown
    logged = project.run("build", "demo.yaml", "--store", "other").stderr
    assert logged.startswith("2 variants, 2 to compile\n") and "[2/2] done" in logged and "\x1b" not in logged
