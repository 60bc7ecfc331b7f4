"""SIGKILL and a full disk at seeded points: the store verifies, its refs load, and the command can be repeated."""

import json
import os
import random
import shutil
import signal
import struct
import sys
import traceback
import warnings
from functools import partial

import pytest

import build_farm
from build_farm import BuildFarmError, api
from build_farm.store import pack_writer
from build_farm.store.backends.registry import open_storage
from build_farm.store.store import open_store
from tests.support import registries, synthetic
from tests.support.project import REPOSITORY
from tests.support.stand_ins import compile_stand_in

pytestmark = pytest.mark.slow

FOLDERS = ("refs", "releases", "layouts", "signatures", "packs", "claims")
# One round is 200 kills.
ROUNDS = int(os.environ.get("KILL_ROUNDS", 1))


def steps_of(command, watched, kill_at=None):
    """Run `command` in a child, which dies just before its `kill_at`th step on a store. Else, return their number."""
    ours, theirs = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if not pid:
        steps = []

        def step(event, arguments):
            on_files = event in ("open", "os.rename", "os.remove") and str(arguments[0]).startswith(watched)
            if on_files or (event == "http.client.send" and not bytes(arguments[1]).startswith((b"GET ", b"HEAD "))):
                steps.append(event)
                if len(steps) == kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(step)
            command()
            os.write(theirs, str(len(steps)).encode())
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(theirs)
    with open(ours) as answer:
        killed = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
        return None if killed else int(answer.read())


def count_files(store):
    storage = open_storage(store)
    return tuple(len(storage.scan(folder)) for folder in (*FOLDERS, "staged", "tmp"))


def kill_often(times, reset, command, repeat=lambda number: True, state_of=count_files):
    """`reset` returns a store in its first state, and `command` takes that store."""
    times *= ROUNDS
    rng, states, invalid, store = random.Random(times), set(), [], reset()
    refs = [tag.ref for tag in api.tags(store=store)]
    # Threads make the number of steps vary a little, so a point past the end is drawn again.
    total, kills = steps_of(partial(command, store), str(store)), 0
    while kills < times:
        store, point = reset(), rng.randint(1, total)
        if steps_of(partial(command, store), str(store), point) is not None:
            continue
        kills += 1
        try:
            assert not api.verify(store=store).damage
            assert refs and all(build_farm.open_release(ref, store).entries for ref in refs)
            states.add(state_of(store))
            if repeat(kills):
                command(store)
                assert not api.verify(store=store).damage
        except (AssertionError, BuildFarmError) as error:
            invalid.append(f"step {point} of {total}: {error}")
    print(f"\n{kills} kills, {len(invalid)} invalid stores, {len(states)} different states")
    assert not invalid and len(states) > 3


def collect(store, **options):
    return api.gc(store=store, keep=0, older_than="0", **options)


@pytest.fixture
def stores(request, tmp_path, monkeypatch):
    """`old` has three releases, of which a tag names the first. `new` has a fourth, which is signed."""
    if "bucket" not in request.fixturenames:  # Many packs, where they are cheap.
        monkeypatch.setattr(pack_writer, "FRAME_BYTES", 600)
        monkeypatch.setattr(pack_writer, "PACK_BYTES", 1500)
    for edits, tag in (([], "lts"), ([0], None), ([0, 1], None), ([0, 0], None)):
        synthetic.release(tmp_path / "old", edits=edits, tag=tag)
    synthetic.release(tmp_path / "new", edits=[0, 1, 1])
    api.keygen(tmp_path / "ci")
    api.sign("demo", key=tmp_path / "ci.key", store=tmp_path / "new")
    return tmp_path / "old", tmp_path / "new"


def restorer(original, store):
    def on_disk():
        shutil.rmtree(store, ignore_errors=True)
        shutil.copytree(original, store)

    def on_s3():
        there = {f"{folder}/{name}" for folder in FOLDERS for name in remote.scan(folder)}
        wanted = {str(path.relative_to(original)) for path in original.rglob("*") if path.is_file()}
        for name in there - wanted:
            remote.delete(name)
        for name in (wanted - there) | {name for name in wanted if name.startswith(("refs/", "layouts/"))}:
            remote.write(name, (original / name).read_bytes())

    remote = open_storage(store)
    return lambda: (on_s3() if remote.remote else on_disk()) or store


@pytest.mark.parametrize(("name", "times"), [("push", 40), ("fetch", 40), ("gc", 30)])
def test_a_command_killed_in_a_directory(stores, tmp_path, name, times):
    old, new = stores
    commands = {
        "push": lambda store: api.push("demo", store, store=new),
        "fetch": lambda store: api.fetch("demo", new, store=store, trust=tmp_path / "ci.pub"),
        "gc": collect,
    }
    kill_often(times, restorer(old, tmp_path / "store"), commands[name])


@pytest.mark.parametrize(("name", "times"), [("push", 10), ("gc", 8)])
def test_a_command_killed_on_s3(stores, bucket, name, times):
    old, new = stores
    commands = {"push": lambda store: api.push("demo", store, store=new), "gc": collect}
    kill_often(times, restorer(old, bucket), commands[name], lambda number: number % 5 == 0)


@pytest.mark.parametrize(("place", "times"), [("directory", 28), ("s3", 8)])
def test_a_repacking_killed(request, tmp_path, place, times):
    """Two refs use a third of the first release's packs."""
    for edits, tag in (([], None), ([0, 1, 2, 3], "lts"), ([0, 1, 2, 3, 0], None)):
        synthetic.release(tmp_path / "sparse", kernels=6, variants=2, size=2000, edits=edits, tag=tag)
    reset = restorer(tmp_path / "sparse", request.getfixturevalue("bucket") if place == "s3" else tmp_path / "store")
    assert len(collect(reset(), dry_run=True).repacked) >= 2
    kill_often(times, reset, collect, lambda number: place == "directory" or number % 4 == 0)


@pytest.mark.parametrize(("name", "times"), [("new release", 10), ("new target and signature", 10)])
def test_a_push_killed_in_a_registry(registry_server, tmp_path, name, times):
    def reset():
        """Copy the registry's own record of the repository, which is quicker than pushing again."""
        shutil.copytree(repositories / "first", repositories / (copy := os.urandom(6).hex()))
        return f"oci://{host}/{copy}"

    def count_links(store):
        return len(list((repositories / store.rpartition("/")[2]).rglob("link")))

    def push(store):
        api.push("demo:next", store, store=ci, key=tmp_path / "ci.key")
        for ref in ("demo:next", *(["demo:amd"] if is_known else [])):
            assert len(open_store(store, tmp_path / "ci.pub").release(ref).layout) == 2

    ci, repositories = tmp_path / "ci", tmp_path / "data/docker/registry/v2/repositories"
    api.keygen(tmp_path / "ci")
    synthetic.release(ci, tag="next")
    with registries.registry(tmp_path) as host:
        api.push("demo:next", f"oci://{host}/first", store=ci)
        digest = synthetic.release(ci, edits=[0], tag="next")
        if is_known := name != "new release":
            api.push(digest, f"oci://{host}/first", store=ci, targets=["gfx942"])
            api.tag(digest, "demo:amd", store=f"oci://{host}/first")
        kill_often(times, reset, push, lambda number: number % 2 == 0, count_links)


def test_a_build_killed(built, tmp_path):
    built.edit("demo.yaml", "[64, 128]", "[64, 256]")

    def build(store):
        assert not api.build(built.folder / "demo.yaml", store=store, tag="next", jobs=1).failures

    kill_often(16, restorer(built.store, tmp_path / "store"), build, lambda number: number % 8 == 0)


def test_a_full_disk_never_changes_what_a_build_releases(project, tmp_path):
    """The disk fills at a seeded write of any process, for a moment or for good. FULL_DISK_POINTS asks for more."""
    library = compile_stand_in("full_disk.c", "amd", tmp_path / "full_disk.so")
    state, scratch = tmp_path / "writes", project.write("tmp/keep", "").parent
    filling = {"LD_PRELOAD": str(library), "FULL_DISK_FOLDER": str(project.folder), "FULL_DISK_STATE": str(state)}
    project.write("ops.py", (REPOSITORY / "tests/support/failing_kernels.py").read_text())
    # gfx942 lacks the first: LLVM prints an error, and returns a binary all the same.
    project.manifest(f"""
        - name: apply
          kernel: ops:call_symbol
          signature: {{x_ptr: "*fp32:16:small"}}
          configs: [{{SYMBOL: llvm.amdgcn.tanh.f32}}, {{SYMBOL: llvm.sqrt.f32}}]
          fallbacks: [{{SYMBOL: llvm.fabs.f32}}]
          env: {json.dumps(filling)}
    """)

    def build(first=0, count=0):
        state.write_bytes(struct.pack("3l", 0, first, first + count))
        env = filling | {"TMPDIR": str(scratch), "XDG_CACHE_HOME": str(project.folder / "local")}
        process = project.start("build", "demo.yaml", "-j1", "--json", env=env | {"PYTHONDONTWRITEBYTECODE": "1"})
        out, err = process.communicate()
        assert "Traceback" not in err, err
        return process.returncode, json.loads(out)

    code, right = build()
    assert code == 0 and sorted(v["status"] for v in right["variants"]) == ["built", "built", "dropped"]
    writes, rng, codes = struct.unpack("3l", state.read_bytes())[0], random.Random(0), set()
    for _ in range(int(os.environ.get("FULL_DISK_POINTS", 5))):
        for folder in (project.store, project.folder / "local"):
            shutil.rmtree(folder, ignore_errors=True)
        code, report = build(rng.randrange(writes), rng.choice([1, 4, writes]))
        codes.add(code)
        assert code or report["releases"] == right["releases"]
        if code:
            assert "No space left" in json.dumps(report), report
            assert build()[1]["releases"] == right["releases"]
        assert not api.verify(store=project.store).damage
    assert codes != {0}
