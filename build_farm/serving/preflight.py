"""Whether this machine can serve a release. Users' modules are imported in a child, which runs this module."""

import importlib
import os
import subprocess
import sys
from collections.abc import Sequence

import msgspec

from build_farm.api.serve import variables
from build_farm.model.errors import LaunchError
from build_farm.model.results import Finding
from build_farm.model.variants import Toolchain
from build_farm.runtime.catalog import Catalog
from build_farm.serving.policy import Policy, Source, from_environment
from build_farm.serving.session import SESSION
from build_farm.store.store import Location
from build_farm.toolchains.common.packages import toolchain_of

_IMPORT_SECONDS = 600


def preflight(
    ref: str, *, store: Location = None, python_path: Sequence[str] = (), sources: bool = True
) -> list[Finding]:
    """Check every GPU, load every code object, and, if `sources`, compare the compilers and the kernels."""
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
        arguments = [device, int(sources), answer.fileno()]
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
    return [Finding("compilers and kernel sources", "mismatch", said[0] if said else f"exit code {done.returncode}")]


def _examine(catalog: Catalog, device: int, sources: bool) -> list[Finding]:
    refs = catalog.shards_for(device)
    built = {toolchain.name: toolchain for toolchain in catalog.root.toolchains} if sources else {}
    by_toolchain = {name: [ref for ref in refs if catalog.shard(ref).kernel.toolchain == name] for name in built}
    subject = f"code objects for {refs[0].target}"
    # First on their own: the import of each starts serving, which imports the same modules as we do below.
    for name, module in (("triton", "triton"), ("flydsl", "flydsl.compiler")):
        if by_toolchain.get(name):
            importlib.import_module(module)
    try:
        catalog.context.driver.set_device(device)
        findings = [
            Finding(subject, "ok", f"{catalog.preload(device, SESSION.preload_launcher):,} verified and loaded")
        ]
    except LaunchError as error:
        findings = [Finding(subject, "mismatch", str(error))]
    if by_toolchain.get("triton"):
        from build_farm.toolchains.triton.serve import preflight as triton_preflight

        findings.append(_compared("Triton", toolchain_of("triton"), built["triton"]))
        findings += triton_preflight.findings(by_toolchain["triton"])
    if by_toolchain.get("flydsl"):
        from build_farm.toolchains.flydsl.serve import preflight as flydsl_preflight

        findings.append(_compared("FlyDSL", toolchain_of("flydsl", ignored="_native_digest.py"), built["flydsl"]))
        findings += flydsl_preflight.findings(list(map(catalog.shard, by_toolchain["flydsl"])))
    return findings


def _compared(subject: str, ours: Toolchain, built: Toolchain) -> Finding:
    if built == ours:
        return Finding(subject, "ok", ours.version)
    if built.version == ours.version:
        return Finding(subject, "mismatch", f"both are {ours.version}, but their Python sources differ")
    return Finding(subject, "mismatch", f"this is {ours.version}; the release was built with {built.version}")


if __name__ == "__main__":
    device, sources, descriptor = map(int, sys.argv[1:])
    # From the environment, since a store's URL may hold a password, and anyone can read a command line.
    (source,) = from_environment(os.environ).releases
    os.write(descriptor, msgspec.json.encode(_examine(Catalog(source.ref, source.store), device, bool(sources))))
