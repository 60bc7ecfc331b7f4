"""The local cache's size limit."""

import os
import random
import time

from build_farm.workers.local_cache import LocalCache


def test_the_files_used_longest_ago_are_removed_and_no_others(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("BUILD_FARM_LOCAL_CACHE_MIB", "1")
    cache, folder = LocalCache(), tmp_path / "build-farm"
    cache.keep_seconds({"gfx942 scale": 1.5})
    names = ["seconds", "notes.txt", "traces/oldest", "logs/older", "history/old", "bindings/new"]
    for age, name in enumerate(reversed(names), 1):
        if name != "seconds":
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(random.Random(age).randbytes(400_000))
        os.utime(folder / name, (0, time.time() - 60 * age))
    assert cache.seconds()
    cache.trim()
    assert [name for name in names if (folder / name).exists()] == [
        "seconds",
        "notes.txt",
        "history/old",
        "bindings/new",
    ]


def test_a_build_keeps_to_the_limit_and_refuses_an_invalid_one(built):
    env = {"XDG_CACHE_HOME": str(built.folder / "local"), "BUILD_FARM_LOCAL_CACHE_MIB": "0"}
    assert built.build(env=env)["compiled"] == 0
    assert (built.folder / "local/build-farm/bindings").exists()
    assert not any(path.is_file() for path in built.folder.glob("local/**/*"))
    refused = built.run("build", "demo.yaml", env=env | {"BUILD_FARM_LOCAL_CACHE_MIB": "1G"}, expect=2)
    assert "invalid BUILD_FARM_LOCAL_CACHE_MIB '1G'" in refused.stderr
