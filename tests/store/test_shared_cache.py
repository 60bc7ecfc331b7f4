import shutil

import pytest

from build_farm import UsageError, api
from build_farm.store.backends.registry import open_storage
from tests.support import servers
from tests.support.project import SCALE_ENTRY

TUNED = """
@triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 100, 200)], key=[])
@triton.jit
def tuned(x, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK == 64)
    tl.store(x + tl.arange(0, BLOCK), 0.0)
"""


def fresh(project, **options):
    """A build on a runner that has nothing."""
    shutil.rmtree(project.store, ignore_errors=True)
    return api.build(project.folder / "demo.yaml", **({"store": project.store, "jobs": 1} | options))


def everything(bucket):
    return {folder: open_storage(bucket).scan(folder).keys() for folder in ("cache", "packs", "claims")}


@pytest.mark.slow
def test_a_fresh_runner_compiles_only_what_changed_and_a_read_only_one_adds_nothing(built, bucket):
    assert built.build("--cache", bucket)["compiled"] == 0  # What was cached here is shared too.
    built.edit("demo.yaml", "[64, 128]", "[64, 128, 256]")
    before = everything(bucket)
    untrusted = fresh(built, cache=bucket, cache_read_only=True)
    assert (untrusted.compiled, everything(bucket), untrusted.warnings) == (2, before, ())
    assert not api.verify(store=built.store).damage
    direct = fresh(built, store=bucket, tag="ci")
    assert (direct.compiled, direct.releases, direct.moved) == (2, untrusted.releases, ("demo", "demo:ci"))
    assert api.verify("demo:ci", store=bucket).objects == 6 and not built.store.exists()
    assert api.gc(store=bucket, keep=0, older_than="0").files == ()
    # A cache that has lost a pack costs compiles, and is whole again afterwards.
    for name in open_storage(bucket).scan("packs"):
        open_storage(bucket).delete(f"packs/{name}")
    assert fresh(built, store=bucket).compiled == 6 and not api.verify(store=bucket).damage


def test_a_cache_that_is_down_costs_a_warning(built):
    env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{servers.free_port()}", "AWS_MAX_ATTEMPTS": "1"}
    built.edit("demo.yaml", "[64, 128]", "[64, 256]")
    output = built.run("build", "demo.yaml", "--cache", "s3://down/x", "--warnings-as-errors", env=env).stdout
    assert output.count("warning: the build went on without the shared cache") == 1 and "demo -> sha256:" in output


def test_shards_fill_the_cache_and_a_last_build_publishes_the_same_release(project, built, tmp_path):
    project.write("ops.py", (project.folder / "ops.py").read_text() + TUNED)
    project.manifest(SCALE_ENTRY + '- {name: tuned, kernel: "ops:tuned", signature: {x: "*fp32:16:small"}}')
    parts = [fresh(project, cache=tmp_path / "shared", shard=f"{number}/3") for number in (1, 2, 3)]
    assert [(len(part.variants), part.failures, part.releases) for part in parts] == [
        (2, [], {}),
        (2, [], {}),
        (1, [], {}),
    ]
    assert api.tags(store=project.store) == []
    last = fresh(project, cache=tmp_path / "shared")
    assert not any(result.seconds for result in last.variants) and len(last.variants) == 5
    assert last.releases == fresh(project).releases


@pytest.mark.parametrize(
    "options",
    [
        {"shard": "0/2"},
        {"shard": "3"},
        {"shard": "1/2", "tag": "x"},
        {"cache_read_only": True},
        {"cache": ""},
        {"cache": "http://x"},
    ],
)
def test_invalid_flags_are_refused(built, options):
    with pytest.raises(UsageError, match=r"--shard|--cache"):
        fresh(built, **options)
