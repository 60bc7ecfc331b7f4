"""Whether this machine can serve a release. Users' modules are imported in a child process."""

import os
import subprocess
import sys
from collections.abc import Sequence

import msgspec

from build_farm.model.errors import LaunchError
from build_farm.model.results import Finding
from build_farm.model.variants import Toolchain
from build_farm.runtime.catalog import Catalog
from build_farm.serving.activation import variables
from build_farm.serving.policy import Policy, Source, from_environment
from build_farm.serving.server import Servers
from build_farm.serving.session import SESSION
from build_farm.store.store import Location

_IMPORT_SECONDS = 600
# Details of a kernel's finding, for every toolchain.
STALE = "stale: its source, a helper or a value that it reads has changed since the build"
UNCHECKED = "it is made at run time, and is checked at its first launch"


def check_machine(ref: str, store: Location, python_path: Sequence[str], sources: bool) -> list[Finding]:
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
    for ref in catalog.shards_for(device):  # Verify here, so that damage raises an error instead of a finding.
        for variant in catalog.shard(ref).variants:
            catalog.code(variant.built, ref.target)
    env = dict(os.environ, PYTHONPATH=os.pathsep.join([*python_path, os.environ.get("PYTHONPATH", "")]))
    env |= variables(Policy((Source(catalog.digest, catalog.location),)), env)
    # In memory, since a deploy job may have no folder that it can write.
    with open(os.memfd_create("findings"), "rb") as answer:
        arguments = [device, int(sources), answer.fileno()]
        command = [sys.executable, "-m", "build_farm.startup.preflight_child", *map(str, arguments)]
        try:
            done = subprocess.run(
                command, env=env, pass_fds=[answer.fileno()], capture_output=True, timeout=_IMPORT_SECONDS
            )
        except subprocess.TimeoutExpired:
            return [Finding("kernel sources", "mismatch", f"importing them took over {_IMPORT_SECONDS} s")]
        answer.seek(0)
        if data := answer.read():
            return msgspec.json.decode(data, type=list[Finding])
    last_line = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
    return [
        Finding(
            "compilers and kernel sources", "mismatch", last_line[0] if last_line else f"exit code {done.returncode}"
        )
    ]


def run_child(servers: Servers) -> None:
    """Load the code objects for one device, run each toolchain's checks, and write the findings for the parent."""
    device, sources, descriptor = map(int, sys.argv[1:])
    # From the environment, since a store's URL may hold a password, and anyone can read a command line.
    (source,) = from_environment(os.environ).releases
    catalog = Catalog(source.ref, source.store)
    shards = list(map(catalog.shard, catalog.shards_for(device)))
    subject, SESSION.servers = f"code objects for {shards[0].target}", servers
    try:
        catalog.context.driver.set_device(device)
        loaded = catalog.preload(device, SESSION.load_host if sources else None)
        findings = [Finding(subject, "ok", f"{loaded:,} verified and loaded")]
    except LaunchError as error:
        findings = [Finding(subject, "mismatch", str(error))]
    used = {shard.kernel.toolchain for shard in shards} if sources else set()
    findings += [
        Finding(name, "mismatch", "unknown toolchain; upgrade build-farm") for name in sorted(used - {*servers})
    ]
    for name, server in servers.items():
        if server and name in used:
            findings += server.preflight(catalog, [shard for shard in shards if shard.kernel.toolchain == name])
    os.write(descriptor, msgspec.json.encode(findings))


def compare_compiler(title: str, installed: Toolchain, version: str, catalog: Catalog) -> Finding:
    """`version` is what the imported compiler reports, which is what a launch compares."""
    built = next(toolchain for toolchain in catalog.root.toolchains if toolchain.name == installed.name)
    if built.version != version:
        return Finding(title, "mismatch", f"this is {version}; the release was built with {built.version}")
    if built.sources != installed.sources:
        return Finding(title, "mismatch", f"both are {version}, but their Python sources differ")
    return Finding(title, "ok", version)
