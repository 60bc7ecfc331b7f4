import json
import os
import re

import pytest
from prometheus_client import CollectorRegistry, multiprocess

from tests.support.project import PRELUDE

pytestmark = pytest.mark.triton

LAUNCHES = """
def launches():
    for n, block in ((5, 64), (5, 64), (16, 64), (5, 8)):
        try:
            ops.scale[(1,)](Tensor(), n, BLOCK=block)
        except build_farm.MissError:
            pass
    ops.reads[(1,)](Tensor())
"""


def test_each_kernel_has_its_counts_and_load_time_in_python_and_in_prometheus(library):
    script = """
launches()
for name, counts in build_farm.kernel_counts().items():
    print(name, counts.hits, counts.inexact_hits, counts.misses, 0 < counts.load_seconds < 60)
print(build_farm.counts())
print(__import__("prometheus_client").generate_latest().decode())
"""
    said = library.served(PRELUDE + LAUNCHES + script, "--metrics").stdout
    assert said.startswith("ops:reads 1 0 0 True\nops:scale 2 1 1 True\nCounts(hits=3, inexact_hits=1, misses=1,")
    assert 'build_farm_launches_total{kernel="ops:scale",result="hits"} 2.0' in said
    assert 'build_farm_load_seconds_total{kernel="ops:reads"}' in said


def test_the_metrics_add_up_over_forked_spawned_and_killed_workers(library, tmp_path):
    script = """
import multiprocessing, os

def work():
    launches()
    os.kill(os.getpid(), 9)

if __name__ == "__main__":
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = os.environ["FOLDER"]  # As a server does, after our start.
    launches()
    for method in ("fork", "spawn"):
        (worker := multiprocessing.get_context(method).Process(target=work)).start()
        worker.join()
"""
    (folder := tmp_path / "metrics").mkdir()
    library.served(PRELUDE + LAUNCHES + script, "--metrics", env={"FOLDER": str(folder)})
    multiprocess.MultiProcessCollector(registry := CollectorRegistry(), str(folder))
    values = [
        registry.get_sample_value("build_farm_launches_total", {"kernel": "ops:scale", "result": result})
        for result in ("hits", "inexact_hits", "misses")
    ]
    assert values == [6, 3, 3]


def test_threads_may_make_their_first_launches_at_once(library):
    script = """
from concurrent.futures import ThreadPoolExecutor

with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda _: launches(), range(4)))
print(build_farm.counts().hits)
"""
    assert library.served(PRELUDE + LAUNCHES + script, "--metrics").stdout == "12\n"


def test_a_miss_is_logged_with_where_it_came_from_and_the_log_still_builds(library):
    script = """import ops, fake
fake.Tensor.shape = (3, 7)
try:
    ops.scale[(1,)](fake.Tensor(), 21, BLOCK=8)
except RuntimeError:
    pass
"""
    for _ in range(2):
        library.served(script, "--miss-log", "misses")
    (line,) = map(json.loads, (library.folder / "misses").open())
    seen = line["seen"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", seen["time"]) and seen["host"] == os.uname().nodename
    assert (seen["call_site"], seen["shapes"]) == ("script.py:4", {"x": "fp32[3, 7]", "n": "21", "BLOCK": "8"})
    library.manifest("- {name: misses, recording: misses, generalize: false}")
    assert len(library.build()["variants"]) == 1
