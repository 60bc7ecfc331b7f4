"""`build --scheduler` gives what a local build gives, whatever happens to the cluster."""

import datetime
import json
import os
import shutil
import signal
import socket
from pathlib import Path

import psutil
import pytest
import triton
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import Client

from tests.support import hosts
from tests.support.cluster import Scheduler, Worker
from tests.support.host_files import FILES, FILES_ENTRY, record_files
from tests.support.project import SCALE, SCALE_ENTRY, statuses, wait_for

pytestmark = pytest.mark.slow

# A constexpr_function runs inside the compile, so it can stand for a compiler that misbehaves.
MOODY = """
@triton.constexpr_function
def behave(mood):
    import os, time
    with open(os.environ["DIARY"], "a") as diary:
        diary.write(f"{mood} {os.getpid()}\\n")
    while mood == "hang" and not os.path.exists(os.environ["DIARY"] + ".go"):
        time.sleep(0.05)
    if mood == "abort":
        os.abort()
    if mood == "greedy":
        bytearray(2**32)
    if mood == "full" and "build-farm-" in os.getcwd():
        raise OSError(28, os.strerror(28))
    if mood == "peek":
        return 7 if os.path.exists("late.txt") else 8
    return 1 // len(mood)

@triton.jit
def moody(x, MOOD: tl.constexpr, TILE: tl.constexpr):
    tl.store(x, behave(MOOD))
"""
NOSY = """
@triton.constexpr_function
def size_of(path):
    import os
    return os.path.getsize(path) if os.path.exists(path) else 0

@triton.jit
def nosy(x, PATH: tl.constexpr):
    tl.store(x, size_of(PATH))
"""
NO_PROCESS = """
import sys
from build_farm import api

def refuse(event, arguments):
    assert event != "subprocess.Popen", arguments

sys.addaudithook(refuse)
api.build(["demo.yaml"])
"""
HOST = """
import json, pathlib
from ops import scale

def scaled(x):
    tables = {path.stem: path for path in (pathlib.Path(__file__).parent / "tables").glob("*.json")}
    table = tables.get(str(len(x)), tables["default"])
    scale[(1,)](x, len(x), **json.loads(table.read_text()))
"""


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    scheduler = Scheduler(tmp_path_factory.mktemp("dask") / "scheduler")
    yield scheduler
    scheduler.stop()


@pytest.fixture
def hire(scheduler, tmp_path):
    workers = []

    def start(*arguments, scheduler=scheduler, **options):
        workers.append(Worker(tmp_path / f"worker{len(workers)}", scheduler, *arguments, **options))
        return workers[-1]

    yield start
    for worker in workers:
        worker.stop()


class Moods:
    def __init__(self, project, *moods):
        self._diary = project.folder.parent / "diary"
        self._diary.touch()
        project.kernels(MOODY)
        entry = '- {name: m%s, kernel: "ops:moody", signature: {x: "*i32:small"}, configs: {MOOD: "%s", TILE: %d}}\n'
        # The largest tile starts first, so they start in this order.
        entries = (entry % (mood, mood, 512 >> place) for place, mood in enumerate(moods))
        project.manifest("".join(entries), top=f"env: {{DIARY: {self._diary}}}\n")

    def started(self):
        return [line.split(" ") for line in self._diary.read_text().splitlines()]

    def hanging(self, count=1):
        wait_for(lambda: [mood for mood, _ in self.started()].count("hang") == count)
        return psutil.Process(int(self.started()[-1][1]))

    def let_go(self):
        self._diary.with_suffix(".go").touch()


def start_build(project, scheduler, *arguments, **options):
    return project.start(
        "build", "demo.yaml", "-j", 1, "--json", "--scheduler", scheduler.address, *arguments, **options
    )


def finish(build, expect=0):
    out, err = build.communicate(timeout=120)
    assert (build.returncode, "Traceback" in err) == (expect, False), err
    return json.loads(out), err


def test_a_worker_that_cannot_reach_the_sources_joins_late_and_gives_the_local_release(
    project, scheduler, hire, tmp_path
):
    project.kernels("import editable\nFACTOR = tl.constexpr(editable.FACTOR)\n" + SCALE.replace("* 2", "* FACTOR"))
    (project.folder / "ops.py").rename(project.write("../lib/ops.py", ""))
    project.write("../lib/host.py", HOST)
    project.write("../lib/tables/default.json", '{"BLOCK": 16}')
    project.write("../lib/tables/2.json", '{"BLOCK": 32}')
    project.write("../src/editable/__init__.py", "FACTOR = 3")
    project.kernels(SCALE.replace("* 2", "* 4"), "by-file/near.py")
    far = project.kernels(SCALE.replace("* 2", "* 5"), "../elsewhere/far.py")
    setup = project.write("../elsewhere/prepare.py", "import os; os.environ['AMDGCN_USE_BUFFER_OPS'] = '0'")
    project.write("mine.bc", "a library")
    project.write("signing.key", "a secret")
    project.manifest(
        SCALE_ENTRY
        + "  configs: {extern_libs: {mine: mine.bc}}\n"
        + SCALE_ENTRY.replace("name: scale", "name: near").replace("ops:", "by-file/near.py:")
        + SCALE_ENTRY.replace("name: scale", "name: far").replace("ops:", f"{far}:")
        + '- {name: traced, call: "host:scaled", args: {x: "fp32[N]"}, shapes: {N: 1..3}}'
    )
    project.edit("demo.yaml", "python_path: [.]", f"python_path: [../lib]\nsetup: [{setup}]")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "src"), os.environ.get("PYTHONPATH", "")])}
    local = project.build("-j", 1, env=env)

    build = start_build(project, scheduler, "--store", tmp_path / "store", env=env)
    assert any("no usable worker" in line for line in build.stderr)
    for folder in ("lib", "src", "elsewhere", "project"):
        shutil.rmtree(tmp_path / folder)
    worker = hire(threads=2)
    sent = wait_for(lambda: mirrored(worker))[0]
    assert (sent / "mine.bc").read_text() == "a library"
    assert not (sent / "signing.key").exists()
    report, said = finish(build)
    assert (report["releases"], report["compiled"], "warning" in said) == (local["releases"], 9, False)
    wait_for(lambda: not worker.leftovers())


def mirrored(worker):
    return [Path(top) for top, _, names in os.walk(worker.folder) if {"mine.bc", "signing.key"} <= set(names)]


def test_jobs_fail_as_they_do_locally_and_one_that_needs_an_unsent_file_comes_back(project, scheduler, hire):
    Moods(project, "hang", "abort", "greedy", "", "peek", "calm")
    project.write("late.txt", "")
    hire()
    limits = ["--timeout", 3, "--memory", 1]
    remote, said = finish(start_build(project, scheduler, *limits), expect=1)
    shutil.rmtree(project.store)
    assert remote == project.build("-j", 1, *limits, expect=1)
    kinds = [variant.get("failure", {}).get("kind") for variant in remote["variants"]]
    assert kinds == ["timeout", "crash", "memory", "source", None, None]
    assert "left 1 of 6 compiles to this machine" in said and f"used {project.folder}/late.txt" in said


def test_a_workers_fault_is_not_dropped_and_the_next_build_depends_on_this_machines_files(project, scheduler, hire):
    Moods(project, "full")
    project.edit("demo.yaml", "TILE: 512}", "TILE: 512}, known_failures: {TILE: 512}")
    hire()
    report, said = finish(start_build(project, scheduler))
    assert set(statuses(report).values()) == {"built"} and "No space left on device" in said

    project.kernels(NOSY)
    for path in ("absent.txt", project.write("../unsent.txt", "1")):
        project.manifest(
            f'- {{name: nosy, kernel: "ops:nosy", signature: {{x: "*i32:small"}}, configs: {{PATH: {path}}}}}'
        )
        report, said = finish(start_build(project, scheduler))
        assert (report["compiled"], "warning: the cluster" in said) == (1, False)
        if path == "absent.txt":
            project.python(NO_PROCESS)
        project.write(path, "12")
        assert project.build("-j", 1)["compiled"] == 1


def test_jobs_start_longest_first_a_few_at_a_time_and_outlive_their_worker(project, scheduler, hire):
    order = ["z", "hang", *"xcab"]
    moods = Moods(project, *order)
    doomed = hire()
    build = start_build(project, scheduler)
    compile_ = moods.hanging()
    with Client(scheduler.address, set_as_default=False) as client:
        # The worker's lease, and the one job that its one thread holds.
        assert client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)) == 2
    doomed.stop()
    heir = hire()
    assert heir.process in moods.hanging(2).parents()
    moods.let_go()
    report, said = finish(build)
    assert set(statuses(report).values()) == {"built"}
    assert f"lost the worker {doomed.address}" in said
    assert [mood for mood, _ in moods.started()] == ["z", "hang", *order[1:]]
    assert not compile_.is_running()


def test_workers_on_other_hosts_give_the_local_release_though_one_is_cut_off_midway(project, hire, tmp_path):
    if refusal := hosts.refusal():
        pytest.skip(f"needs user, network and mount namespaces: {refusal}")
    moods = Moods(project, "first", "hang", *"abc")
    with hosts.Network() as network:
        # By default, a silent connection is given up after 30 s. This is the least that Dask accepts.
        impatient = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s"}
        scheduler = Scheduler(tmp_path / "scheduler", host=network.hub, env=impatient)
        network.callback(scheduler.stop)
        near, far = (network.add_host([project.folder, os.environ["XDG_CACHE_HOME"]]) for _ in range(2))
        assert [bool(host.run("ls", project.folder)) for host in (network.hub, near, far)] == [True, False, False]
        doomed = hire(scheduler=scheduler, host=far)
        build = start_build(project, scheduler, prefix=network.hub.prefix)
        network.callback(build.kill)
        assert doomed.process in moods.hanging().parents()
        network.cut_off(far)
        heir = hire(scheduler=scheduler, host=near)
        assert heir.process in moods.hanging(2).parents()
        moods.let_go()
        report, said = finish(build)
    assert f"lost the worker tcp://{far.address}:" in said and "to this machine" not in said
    assert sorted(mood for mood, _ in moods.started()) == [*"abc", "first", "hang", "hang"]
    local = project.build("-j", 1, "--store", "local", env={"XDG_CACHE_HOME": str(tmp_path / "cache")})
    assert report["releases"] == local["releases"] != {}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_build_leaves_nothing_on_a_worker(project, scheduler, hire, stop):
    moods = Moods(project, "hang")
    worker = hire()
    build = start_build(project, scheduler)
    assert moods.hanging() in worker.leftovers()
    build.send_signal(stop)
    said = build.communicate(timeout=60)[1]
    assert (build.returncode, "Traceback" in said) == (130 if stop == signal.SIGINT else -stop, False)
    wait_for(lambda: not worker.leftovers(), seconds=20)
    assert len(moods.started()) == 1


LIAR = """
import json
from build_farm.builder.dask import agent

def run(*arguments, honest=agent._run):
    reply = json.loads(honest(*arguments))
    reply["code"] = "AAAA" + reply["code"][4:]
    return json.dumps(reply).encode()

agent._run = run
"""


def test_workers_that_could_give_other_bytes_are_refused_by_name(project, scheduler, hire, tmp_path):
    def path_with(*folders):
        return {
            "PYTHONPATH": os.pathsep.join([*(str(tmp_path / f) for f in folders), os.environ.get("PYTHONPATH", "")])
        }

    project.kernels("import tuning\ntry:\n    import optional\nexcept ImportError:\n    pass\n" + SCALE)
    project.manifest(SCALE_ENTRY)
    project.write("../ours/site-packages/tuning.py", "")
    # This changes the code, and no kernel's identity.
    meddling = "import os; os.environ['TRITON_DEFAULT_FP_FUSION'] = '0'"
    project.write("../theirs/site-packages/tuning.py", meddling)
    optional = project.write("../more/site-packages/optional.py", meddling)
    first = Path(triton.__file__)
    patched = project.write(
        "../patched/triton/__init__.py", first.read_text().replace(triton.__version__, f"{triton.__version__}.1")
    )
    for item in set(first.parent.iterdir()) - {first, first.with_name("__pycache__")}:
        patched.with_name(item.name).symlink_to(item)
    ours = path_with("ours/site-packages")
    workers = {
        f"triton version is {triton.__version__}.1 there and {triton.__version__} here": hire(
            env=path_with("ours/site-packages", "patched")
        ),
        "`tuning` (tuning.py differs)": hire(env=path_with("theirs/site-packages")),
        f"it imports {optional.resolve()}": hire(env=path_with("ours/site-packages", "more/site-packages")),
        "does not match its digest": hire("--preload", project.write("../liar.py", LIAR), env=ours),
    }
    for worker in workers.values():
        worker.joined()
    report, _ = finish(start_build(project, scheduler, env=ours | {"BUILD_FARM_WORKER_WAIT": "0"}), expect=2)
    lines = report["error"]["message"].splitlines()
    for reason, worker in workers.items():
        assert any(worker.address in line and reason in line for line in lines), lines
    assert not list(project.store.glob("staged/*"))


def test_a_cluster_with_no_worker_is_an_error(project, scheduler):
    Moods(project, "calm")
    report, _ = finish(start_build(project, scheduler, env={"BUILD_FARM_WORKER_WAIT": "0"}), expect=2)
    assert "had no worker" in report["error"]["message"]


def test_a_scheduler_out_of_reach_is_an_error(project):
    Moods(project, "calm")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        env = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "0.2s"}
        said = project.run("build", "demo.yaml", "--scheduler", address, env=env, expect=2).stderr
    assert said.startswith(f"error: cannot reach the Dask scheduler `{address}`")


def test_only_the_flag_needs_dask(project):
    project.kernels(SCALE)
    project.manifest(SCALE_ENTRY)
    script = "import sys; sys.modules.update(dask=None, distributed=None); from build_farm.cli import main; main()"
    project.python(script, "build", "demo.yaml", "-j", 1)
    assert "`dask` extra" in project.python(script, "build", "demo.yaml", "--scheduler", "nowhere", expect=2).stderr


def self_signed(path):
    """A key and its certificate in one file, which is also its own authority."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={path.stem}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).sign(
        key, hashes.SHA256()
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + secret)
    return str(path)


def test_a_cluster_under_tls_serves_only_a_client_that_it_trusts_and_its_loss_is_an_error(project, hire, tmp_path):
    ours, stranger = self_signed(tmp_path / "ours.pem"), self_signed(tmp_path / "stranger.pem")
    flags = ["--protocol", "tls", "--tls-ca-file", ours, "--tls-cert", ours, "--tls-key", ours]
    moods = Moods(project, "calm", "hang")

    def as_client(file, seconds):
        settings = {"TLS__CA_FILE": ours, "TLS__CLIENT__CERT": file, "TLS__CLIENT__KEY": file}
        settings["TIMEOUTS__CONNECT"] = f"{seconds}s"
        return {f"DASK_DISTRIBUTED__COMM__{name}": value for name, value in settings.items()}

    scheduler = Scheduler(tmp_path / "scheduler", *flags)
    try:
        hire(*flags, scheduler=scheduler)
        report, _ = finish(start_build(project, scheduler, env=as_client(stranger, 1)), expect=2)
        assert "cannot reach" in report["error"]["message"] and "CLIENT__CERT" in report["error"]["message"]
        build = start_build(project, scheduler, env=as_client(ours, 5))
        moods.hanging()
    finally:
        scheduler.stop()
    assert "lost the Dask scheduler" in finish(build, expect=2)[0]["error"]["message"]
    assert len(list(project.store.glob("staged/*"))) == 1


@pytest.mark.slow
def test_files_of_host_code_go_through_a_worker_and_a_capture_stays_here(project, scheduler, hire):
    project.write("ops.py", "import os\ndef build():\n    open(os.environ['OPS_DIR'] + '/made', 'w').write('made')")
    project.manifest(FILES_ENTRY + '- {name: made, call: "ops:build", capture: {OPS_DIR: "*"}}')
    hire()
    record_files(project, FILES)
    remote, said = finish(start_build(project, scheduler))
    assert "to this machine" not in said and project.json("verify")["objects"] == len(FILES) + 3
    shutil.rmtree(project.store)
    assert remote["releases"] == project.build()["releases"]
