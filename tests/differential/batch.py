"""Builds many cases as one manifest, edits them, builds again, and compares what is built and served with the JIT."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field

from tests.support.project import REPOSITORY, Project

FAULTS = ("stale builds", "stale hits", "missed hits", "errors")
COUNTS = ("edits", "edits that changed the binary", "exact hits", "refusals", "failed builds", *FAULTS)


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    # A line for each fault and each failed build.
    findings: list[str] = field(default_factory=list)

    def note(self, what, case, detail):
        self.counts[what] += 1
        self.findings.append(f"{what}: {case}: {detail}")


def check(cases, folder, hip_library):
    """`folder` must be empty. It is left with the sources in `before` and `after`."""
    tally, project = Tally(), Project(folder / "after")
    environment = {"XDG_CACHE_HOME": str(folder / "cache"), "STAND_IN_ARCH": "gfx942", "OMP_NUM_THREADS": "1"}
    environment["BUILD_FARM_HIP_LIBRARY"] = str(hip_library)
    before = _write(Project(folder / "before"), [case.before for case in cases])
    _write(project, [case.before for case in cases])
    old, old_release = _build(project, cases, before, environment, "old", tally)
    after = _write(project, [case.after for case in cases])
    new, new_release = _build(project, [case for case in cases if case.name in old], after, environment, "new", tally)

    runs = {}
    for case in cases:
        original = {"module": case.name, "folder": str(folder / "before"), "variables": before}
        edited = {"module": case.name, "folder": str(project.folder), "variables": after}
        from_old = {"release": old_release, "store": str(project.store), "live_edit": ""}
        runs[f"{case.name} jit"] = edited
        if case.name in old:
            runs[f"{case.name} old"] = edited | from_old
        if case.name in old and case.live_edit:
            runs[f"{case.name} live"] = original | from_old | {"live_edit": case.live_edit}
        if case.name in new:
            runs[f"{case.name} new"] = edited | from_old | {"release": new_release}
    answers = _launch(runs, folder, environment)
    for case in cases:
        launched = {step: answers.get(f"{case.name} {step}") for step in ("jit", "old", "live", "new")}
        _judge(case, launched, old.get(case.name), new.get(case.name), tally)
    return tally


def _judge(case, launched, built, rebuilt, tally):
    if errors := [text for text in launched.values() if text and not text.startswith(("sha256:", "refused:"))]:
        tally.note("errors", case, errors[0])
        return
    tally.counts["edits"] += 1
    tally.counts["edits that changed the binary"] += built not in (None, launched["jit"])
    if rebuilt not in (None, launched["jit"]):
        tally.note("stale builds", case, "the old code" if rebuilt == built else "neither the old code nor the JIT's")
    for step in filter(launched.get, ("old", "live", "new")):
        if launched[step] == launched["jit"]:
            tally.counts["exact hits"] += 1
        elif launched[step].startswith("sha256:"):
            tally.note("stale hits", case, f"{step} release" if step != "live" else "edited while running")
        elif step == "new" or case.kind == "comment":
            tally.note("missed hits", case, f"{step} release {launched[step]}")
        else:
            tally.counts["refusals"] += 1


def _write(project, sources):
    """Write the files that differ, and return the variables."""
    texts = {name: text for source in sources for name, text in source.items()}
    shutil.rmtree(project.folder / "__pycache__", ignore_errors=True)
    for name, text in texts.items():
        path = project.folder / name
        if not name.startswith("$") and not (path.exists() and path.read_text() == text):
            project.folder.mkdir(exist_ok=True)
            path.write_text(text)
    return {name[1:]: text for name, text in texts.items() if name.startswith("$")}


def _build(project, cases, variables, environment, tag, tally):
    """Return each entry's digest, and the release. An entry that fails with a message is left out."""
    while cases:
        entries = "".join(f"- {json.dumps(case.entry)}\n" for case in cases)
        project.manifest(entries, top=f"env: {json.dumps(variables)}\n")
        process = project.start("build", "demo.yaml", "-j1", "--json", "--tag", tag, env=environment)
        output, log = process.communicate()
        assert output, log
        report = json.loads(output)
        if process.returncode == 0:
            return {variant["name"]: variant["digest"] for variant in report["variants"]}, f"demo:{tag}"
        failures = {v["name"]: v["failure"]["message"] for v in report.get("variants", ()) if v["status"] == "failed"}
        problems = (report.get("error") or {}).get("problems", ())
        failures |= {cases[problem["line"] - 7].name: problem["cause"] for problem in problems}
        assert failures, output + log
        for case in cases:
            if case.name in failures:
                tally.note("failed builds", case, failures[case.name])
        cases = [case for case in cases if case.name not in failures]
    return {}, None


def _launch(runs, folder, environment):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(REPOSITORY)]))
    done = subprocess.run(
        [sys.executable, "-m", "tests.differential.launcher"],
        input=json.dumps(runs),
        cwd=folder,
        env=os.environ | environment | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
