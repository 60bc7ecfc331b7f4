"""Writes a starter manifest: finds the kernels, guesses their types, and compiles each guess."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from build_farm.builder.options import BuildOptions
from build_farm.builder.pipeline import run_build
from build_farm.manifest.schema import manifest_schema
from build_farm.model.errors import ManifestError, UsageError
from build_farm.model.results import Progress, Starter
from build_farm.model.targets import DEFAULT_TARGETS, TARGETS, target_name
from build_farm.model.targets.products import target_hint
from build_farm.scaffold import template
from build_farm.scaffold.search import discover
from build_farm.toolchains.common.guesses import Discovery, Guess

_TRIAL_SECONDS, _TRIAL_GIB = 120, 4


def write_starter(
    module: str,
    to: str | os.PathLike[str] | None,
    targets: Sequence[str],
    python_path: Sequence[str],
    progress: Progress | None,
) -> Starter:
    is_file = module.endswith(".py")
    name = _name(Path(module).stem if is_file else module)
    path, chosen = Path(to or f"{name}.yaml"), _targets(targets)
    if os.path.lexists(path):
        raise UsageError(f"{path} already exists. Name another file with --to.")
    if not is_file and any(Path(module.partition(".")[0] + suffix).exists() for suffix in ("", ".py")):
        python_path = list(dict.fromkeys([*python_path, "."]))
    discovery = _find_kernels(module, python_path, chosen[0])
    tried = _best_guesses(_with_unique_names(discovery.kernels), chosen, python_path, progress)

    def placed(place: str) -> str:
        return f"{os.path.relpath(module, path.parent)}:{place.rpartition(':')[2]}" if is_file else place

    lines = list(template.head_lines(name, chosen, [os.path.relpath(folder, path.parent) for folder in python_path]))
    left_out = {place: cause for place, (_, cause, _) in discovery.unimportable.items()}
    lines += template.commented(list(left_out.values()))
    for guess, failed in tried:
        working = [target for target in chosen if target not in failed]
        entry = list(template.entry_lines(replace(guess, place=placed(guess.place)), working if failed else ()))
        reasons = {why: ", ".join(t for t in failed if failed[t] == why) for why in failed.values()}
        lines += template.commented([f"This guess fails on {where}: {why}" for why, where in reasons.items()])
        lines += [*(entry if working else template.commented(entry)), ""]
        if not working:
            left_out[guess.name] = failed[chosen[0]]
    lines[-1:] = template.host_lines([replace(host, place=placed(host.place)) for host in discovery.hosts])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_name(template.SCHEMA_FILE).write_text(json.dumps(manifest_schema(), indent=2) + "\n")
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}. Name another file with --to.") from None
    entries = tuple(guess.name for guess, _ in tried if guess.name not in left_out)
    return Starter(str(path), str(path.with_name(template.SCHEMA_FILE)), entries, left_out)


def _targets(given: Sequence[str]) -> list[str]:
    names = [given] if isinstance(given, str) else given or DEFAULT_TARGETS
    for text in names:
        if target_name(text) not in TARGETS:
            raise UsageError(f"--target {text}: unknown target; {target_hint(text, TARGETS)}")
    return list(dict.fromkeys(map(target_name, names)))


def _find_kernels(module: str, python_path: Sequence[str], target: str) -> Discovery:
    if not re.fullmatch(r".+\.py|\w+(\.\w+)*", module):
        raise UsageError(f"invalid module name `{module}`. Write `package.module` or `folder/file.py`.")
    for folder in python_path:
        if not os.path.isdir(folder):
            raise UsageError(f"--python-path {folder}: no such folder.")
    discovery = discover(module, python_path, TARGETS[target])
    if not discovery.kernels:
        for code, cause, remedy in discovery.unimportable.values():
            if code == "not-found":
                remedy += (
                    "\n  note    `init` takes paths from the current folder, and module folders from --python-path"
                )
            raise UsageError(f"{cause}\n  try     {remedy}")
        raise UsageError(f"`{module}` defines no kernel. Name the module that has the @triton.jit functions.")
    return discovery


def _name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", text).lstrip("_.-")[:90] or "kernels"


def _with_unique_names(guesses: Iterable[Guess]) -> list[Guess]:
    named: dict[str, Guess] = {}
    for guess in guesses:
        name = base = _name(guess.name)
        while name in named:
            name = f"{base}.{int(name.removeprefix(base).lstrip('.') or 1) + 1}"
        named[name] = replace(guess, name=name)
    return list(named.values())


def _best_guesses(
    guesses: Sequence[Guess], targets: Sequence[str], python_path: Sequence[str], progress: Progress | None
) -> list[tuple[Guess, dict[str, str]]]:
    """Pick each kernel's first guess that fails on the fewest targets, with the reason on each of those."""
    failures = _compile(guesses, targets, python_path, progress)
    others = [other for guess in guesses if guess.name in failures for other in guess.alternatives()]
    again = _compile([replace(other, name=f"k{at}") for at, other in enumerate(others)], targets, python_path, None)
    best = {guess.name: (guess, failures.get(guess.name, {})) for guess in guesses}
    for at, other in enumerate(others):
        if len(failed := again.get(f"k{at}", {})) < len(best[other.name][1]):
            best[other.name] = other, failed
    return list(best.values())


def _compile(
    guesses: Sequence[Guess], targets: Sequence[str], python_path: Sequence[str], progress: Progress | None
) -> dict[str, dict[str, str]]:
    """Build the guesses. Returns, for each one that fails, the reason on each target."""
    failures: dict[str, dict[str, str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        manifest = Path(folder, "trial.yaml")
        while remaining := [guess for guess in guesses if guess.name not in failures]:
            text = "\n".join(template.head_lines("trial", targets, list(map(os.path.abspath, python_path)))) + "\n"
            starts = {}
            for guess in remaining:
                starts[text.count("\n") + 1] = guess.name
                text += "\n".join(template.entry_lines(_one_variant(guess))) + "\n"
            manifest.write_text(text, encoding="utf-8")
            try:
                result = run_build(
                    BuildOptions([manifest], Path(folder, "store"), _TRIAL_SECONDS, _TRIAL_GIB), progress
                )
            except ManifestError as error:
                for problem in error.problems:
                    start = max((line for line in starts if line <= problem.at.line), default=0)
                    if not start:
                        raise
                    failures[starts[start]] = dict.fromkeys(targets, problem.cause.partition("\n")[0])
                continue
            for outcome in result.variants:
                if outcome.failure:
                    why = outcome.failure.message.strip().partition("\n")[0]
                    failures.setdefault(outcome.variant.name, {})[outcome.variant.target.name] = why
            break
    return failures


def _one_variant(guess: Guess) -> Guess:
    """Narrow a guess to one `@autotune` config and one size class, and make its path absolute."""
    place, _, function = guess.place.rpartition(":")
    return replace(
        guess,
        place=f"{os.path.abspath(place)}:{function}" if place.endswith(".py") else guess.place,
        signature={name: f"{text}:small" if text.startswith("*") else text for name, text in guess.signature.items()},
        config=guess.config | guess.tuned,
    )
