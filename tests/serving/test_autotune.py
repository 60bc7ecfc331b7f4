import json
import sys

import pytest

pytestmark = pytest.mark.triton

PRELUDE = """
import build_farm, ops
from fake import Tensor

def launch(n, address=0x100):
    ops.TIMED.clear()
    ops.tuned[(1,)](Tensor(address=address), n)
    print(ops.tuned.best_config.kwargs["BLOCK"], len(ops.TIMED))
"""


def choices(library, body, *options):
    return [tuple(map(int, line.split())) for line in library.served(PRELUDE + body, *options).stdout.splitlines()]


def test_only_built_configs_are_timed_and_only_once(library):
    # 256 is not built; for n=64 the kernel prunes 128 itself; for n=32 one is left, so nothing is timed.
    assert choices(library, "for n in (1024, 1024, 64, 32): launch(n)") == [(128, 3), (128, 0), (64, 2), (32, 0)]


def test_a_pinned_winner_skips_the_timing(library):
    assert choices(library, "launch(2048); launch(4096)") == [(32, 0), (128, 0)]


def test_a_winner_that_is_not_built_for_these_arguments_is_chosen_again(library):
    body = "for n, at in [(1024, 16), (1024, 4), (1024, 4), (1024, 16), (4096, 4)]: launch(n, at)"
    assert choices(library, body + "\nprint(build_farm.counts().misses)") == [
        (128, 3),
        (64, 2),
        (64, 0),
        (128, 0),
        (64, 2),
        (0,),
    ]


def test_with_no_config_built_the_miss_is_raised_and_warmup_loads_the_built_ones(library, hip):
    body = """
try:
    launch(33)
except build_farm.MissError as error:
    print(int("`EVEN` is False" in str(error)), len(ops.tuned.warmup(Tensor(), 1024, grid=(1,))))
"""
    assert choices(library, body) == [(1, 3)]
    assert (len(hip.calls("load")), hip.launches()) == (3, [])


def test_a_config_that_only_the_manifest_lists_can_be_chosen(library):
    library.manifest(
        '- {name: t, kernel: "ops:tuned", signature: {x: "*fp32", n: i32}, configs: {BLOCK: 16, EVEN: true}}'
    )
    library.build()
    assert choices(library, "launch(1024)") == [(16, 0)]


def test_a_recording_pins_the_winners_that_it_saw(library):
    program = library.write("serve.py", PRELUDE + "launch(64)")
    env = {"TRITON_CACHE_DIR": str(library.folder / "cache")}
    assert library.run("record", "--to", "seen", "--", sys.executable, program, env=env).stdout == "64 2\n"
    winners = [line for line in map(json.loads, (library.folder / "seen").open()) if "winner" in line]
    assert [(line["when"], line["winner"]["BLOCK"]) for line in winners] == [({"x": "fp32", "n": 64}, 64)]
    library.manifest("- {name: seen, recording: seen, generalize: false}")
    assert len(library.build()["variants"]) == 2
    assert choices(library, "launch(64); launch(128)", "--exact") == [(64, 0), (64, 2)]


def test_a_winner_must_be_a_config_that_is_built(library):
    library.edit("demo.yaml", "config: {BLOCK: 32}", "config: {BLOCK: 256}")
    assert "this winner is not one of the entry's configs on gfx942" in library.problems()[0]


def test_forbidden_timing_is_a_miss_and_plan_and_preflight_list_it(library):
    body = """
launch(2048); launch(32)
try:
    launch(1024)
except build_farm.MissError as error:
    print(int("ops:tuned on gfx942 would time 3 configs" in str(error) and "n=1024" in str(error)), len(ops.TIMED))
"""
    assert choices(library, body, "--no-autotune") == [(32, 0), (32, 0), (1, 0)]
    timed = library.json("plan", "demo.yaml", "--target", "gfx942")["timed"]
    assert timed == [{"kernel": "ops:tuned", "target": "gfx942", "configs": 3, "always": False, "unless": ["n"]}]

    library.edit("demo.yaml", "winners:", "x-winners:")
    assert (
        "ops:tuned on sm_90 would time up to 3 configs: no winner is pinned" in library.run("plan", "demo.yaml").stdout
    )
    library.build()
    for value, status in (("0", "ok"), ("1", "mismatch")):
        report = library.json(
            "preflight", "demo", "--no-sources", env={"BUILD_FARM_NO_AUTOTUNE": value}, expect=int(value)
        )
        assert [item["status"] for item in report["findings"] if "autotuning of" in item["subject"]] == [status]


HOST = """
import ops, torch

def host(n):
    ops.tuned[(1,)](torch.empty(n, device="cuda"), n)
"""


def test_a_call_entry_takes_winners_from_a_recording_or_from_the_manifest(library):
    library.write("host.py", HOST)
    program = library.write("serve.py", PRELUDE + "launch(128)")
    library.run("record", "--to", "seen", "--", sys.executable, program, env={"TRITON_CACHE_DIR": "cache"})
    winners = "[seen, {kernel: tuned, when: {n: 256, x: '*fp32'}, config: {BLOCK: 64}}]"
    library.manifest(f"- {{name: host, call: 'host:host', shapes: {{n: [128, 256]}}, winners: {winners}}}")
    library.build()
    assert choices(library, "launch(128); launch(256)", "--no-autotune") == [(128, 0), (64, 0)]

    check = ["check", "demo", "--target", "gfx942", "--no-autotune", "--", sys.executable, "-c"]
    said = library.run(*check, "import host; host.host(128); host.host(512)", expect=1).stdout
    assert said.count("would time") == 1 and "n=512" in said

    library.edit("demo.yaml", "{kernel: tuned, ", "{kernel: tuner, config: {}}, {config: {BLOCK: 8}}, {")
    problems = "\n".join(library.problems())
    assert "launches no autotuned kernel `tuner` on gfx942 | did you mean `tuned`" in problems
    assert "this winner is not one of the configs that the entry launches" in problems


@pytest.mark.slow
def test_a_recorded_winner_is_not_given_to_another_modules_kernel_of_the_same_name(library):
    library.write("other.py", (library.folder / "ops.py").read_text().replace("n + EVEN", "n - EVEN"))
    library.write("host.py", HOST.replace("ops, ", "ops, other, ") + "    other.tuned[(1,)](torch.empty(n).cuda(), n)")
    launch = "import other; launch(128); other.tuned[(1,)](Tensor(), 128); print(other.tuned.best_config.num_warps)"
    first_wins = "import other; other.tuned._do_bench = lambda call, quantiles: [call() or 1] * 3\n"
    program = library.write("serve.py", PRELUDE + first_wins + launch)
    said = library.run("record", "--to", "seen", "--", sys.executable, program, env={"TRITON_CACHE_DIR": "cache"})
    assert said.stdout == "128 3\n1\n"
    library.manifest("- {name: host, call: 'host:host', shapes: {n: 128}, winners: [seen]}")
    library.build()
    assert choices(library, launch, "--no-autotune") == [(128, 0), (1,)]
