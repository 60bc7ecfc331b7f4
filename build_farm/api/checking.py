"""Whether this machine can serve a release. Users' modules are imported in a child, which runs this module."""

import importlib
import os
import subprocess
import sys
from collections.abc import Sequence

import msgspec

from build_farm.api.serving import variables
from build_farm.model.errors import LaunchError
from build_farm.model.results import Finding
from build_farm.runtime.catalog import Catalog
from build_farm.runtime.policy import Policy, Source
from build_farm.store.store import Location

_IMPORT_SECONDS = 600


def preflight(
    ref: str, *, store: Location = None, python_path: Sequence[str] = (), sources: bool = True
) -> list[Finding]:
    """Check every GPU, load every code object, and, if `sources`, compare Triton and the installed kernels."""
    catalog = Catalog(ref, store)
    try:
        devices = range(catalog.context.driver.device_count())
    except LaunchError as error:
        return [Finding("GPU", "mismatch", str(error))]
    findings, first_of_target = [], dict[str, int]()
    for device in devices:
        try:
            first_of_target.setdefault(target := catalog.shards_for(device)[0].target, device)
            findings.append(Finding(f"GPU {device}", "ok", target))
        except LaunchError as error:
            findings.append(Finding(f"GPU {device}", "mismatch", str(error)))
    for device in first_of_target.values():
        findings += _in_child(catalog, device, python_path, sources)
    return list(dict.fromkeys(findings))


def _in_child(catalog: Catalog, device: int, python_path: Sequence[str], sources: bool) -> list[Finding]:
    for ref in catalog.shards_for(device):  # Damage is an error of its own, so find it here.
        for variant in catalog.shard(ref).variants:
            catalog.code(variant.built, ref.target)
    env = dict(os.environ, PYTHONPATH=os.pathsep.join([*python_path, os.environ.get("PYTHONPATH", "")]))
    env |= variables(Policy((Source(catalog.digest, catalog.location),)), env)
    # In memory, since a deploy job may have no folder that it can write.
    with open(os.memfd_create("findings"), "rb") as answer:
        arguments = [catalog.digest, catalog.location, device, int(sources), answer.fileno()]
        command = [sys.executable, "-m", __name__, *map(str, arguments)]
        try:
            done = subprocess.run(
                command, env=env, pass_fds=[answer.fileno()], capture_output=True, timeout=_IMPORT_SECONDS
            )
        except subprocess.TimeoutExpired:
            return [Finding("kernel sources", "mismatch", f"importing them took over {_IMPORT_SECONDS} s")]
        answer.seek(0)
        if data := answer.read():
            return msgspec.json.decode(data, type=list[Finding])
    said = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
    return [Finding("Triton and kernel sources", "mismatch", said[0] if said else f"exit code {done.returncode}")]


def _examine(catalog: Catalog, device: int, sources: bool) -> list[Finding]:
    shards = catalog.shards_for(device)
    subject = f"code objects for {shards[0].target}"
    try:
        catalog.context.driver.set_device(device)
        findings = [Finding(subject, "ok", f"{catalog.preload(device):,} verified and loaded")]
    except LaunchError as error:
        findings = [Finding(subject, "mismatch", str(error))]
    if sources:
        # First on its own: its import starts serving, which imports the same modules as the next line.
        importlib.import_module("triton")
        from build_farm.toolchains.triton import preflight as triton_preflight

        findings += triton_preflight.findings(catalog.root, shards)
    return findings


if __name__ == "__main__":
    digest, location, *numbers = sys.argv[1:]
    device, sources, descriptor = map(int, numbers)
    os.write(descriptor, msgspec.json.encode(_examine(Catalog(digest, location), device, bool(sources))))
