"""Fetching a release from MinIO and docker-registry, beside Triton's cache of the same kernels as a gzipped tar."""

import argparse
import hashlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.contenders import Builders
from benchmarks.measuring import environment, run, spread, timed
from benchmarks.suites import SUITES, Suite
from build_farm.model.release import Ref
from build_farm.store.backends.directory import Directory
from build_farm.store.backends.files import FileRemote
from build_farm.store.publish import Objects, publish
from build_farm.store.refs.moves import move_ref
from build_farm.store.store import open_store
from tests.support import registries, servers

# Each archive, and the files of the cache that it takes. The second has what TRITON_STORE_BINARY_ONLY=1 keeps.
ARCHIVES = {"cache.tar.gz": "*", "binaries.tar.gz": "*.hsaco *.json *.source"}
# The size of each suite. 10,000 GEMMs would take hours to compile.
OBJECTS = {"small": 10_000, "gemms": 480}
STREAM_FROM_S3 = """
import boto3, shutil, sys
shutil.copyfileobj(boto3.client("s3").get_object(Bucket=sys.argv[1], Key=sys.argv[2])["Body"], sys.stdout.buffer)
"""


@dataclass(frozen=True)
class Server:
    name: str
    endpoint: str
    # Given an endpoint, which may be a proxy's: the URL of a store, and the variables that go with it.
    store: Callable[[str], tuple[str, dict[str, str]]]
    # Uploads an archive, and returns the command that streams it back.
    upload: Callable[[Path], list[str]]


@contextmanager
def s3(folder: Path) -> Iterator[Server]:
    def upload(archive: Path) -> list[str]:
        servers.s3_client(endpoint).upload_file(str(archive), bucket, archive.name)
        return [sys.executable, "-c", STREAM_FROM_S3, bucket, archive.name]

    with servers.minio(folder) as endpoint:
        os.environ["AWS_ENDPOINT_URL"], bucket = endpoint, servers.new_bucket(endpoint)
        yield Server("S3", endpoint, lambda url: (f"s3://{bucket}/farm", {"AWS_ENDPOINT_URL": url}), upload)


@contextmanager
def registry(folder: Path) -> Iterator[Server]:
    def upload(archive: Path) -> list[str]:
        oras = [servers.find_tool("oras"), "blob"]
        subprocess.run([*oras, "push", "--plain-http", f"{host}/cache", archive], check=True, capture_output=True)
        blob = f"{host}/cache@sha256:{hashlib.sha256(archive.read_bytes()).hexdigest()}"
        return [*oras, "fetch", "--plain-http", "--no-tty", "--output", "-", blob]

    with registries.registry(folder) as host:
        yield Server("registry", f"http://{host}", lambda url: (f"{url.replace('http', 'oci', 1)}/farm", {}), upload)


def prepare(work: Path, suite: Suite, count: int) -> None:
    """Compile the kernels both ways. Then edit one, and get that release on the same runner and on a fresh one."""
    (source := work / "source").mkdir(parents=True, exist_ok=True)
    for stale in work.glob("prepared-*"):
        stale.unlink()
    for name in ("first", "same", "fresh"):
        shutil.rmtree(work / name, ignore_errors=True)
    builders = Builders(suite.write_manifest(source, count))
    if builders.ours(work / "first") != builders.pool(work):
        sys.exit("our code objects differ from the baseline's")
    for archive, patterns in ARCHIVES.items():
        files = sorted(path for pattern in patterns.split() for path in work.glob(f"triton/*/{pattern}"))
        names = "\n".join(str(path.relative_to(work)) for path in files)
        subprocess.run(["tar", "-czf", archive, "-T", "-"], cwd=work, input=names, text=True, check=True)
    shutil.copytree(work / "first", work / "same")
    Builders(suite.write_manifest(source, count, edited=True)).ours(work / "same")
    republish(work / "same/store", work / "fresh/store")
    (work / f"prepared-{count}").touch()


def republish(source: Path, destination: Path) -> None:
    """Pack a release as a cold build in `destination` would, without compiling it again."""
    release, store = open_store(source).release("bench"), FileRemote(Directory(str(destination))).create()
    root, shards = release.root, release.contents().shards
    with store.claim() as claim:
        objects = Objects(store.storage, claim)
        objects.read = partial(release.blob, target=root.targets[0].name)
        names = {"name": root.name, "toolchains": root.toolchains, "targets": root.targets}
        move_ref(store, Ref(root.name), publish(objects, **names, shards=shards, messages={}, threads=2)[0].digest)


def transfer(server: Server, command: str, store: Path, endpoint: str | None = None) -> None:
    url, variables = server.store(endpoint or server.endpoint)
    run(
        "build_farm",
        command,
        "bench",
        "--store",
        store,
        "--to" if command == "push" else "--from",
        url,
        "--json",
        **variables,
    )


def traffic(server: Server, command: str, store: Path) -> tuple[int, int]:
    """Count the requests of a transfer, and the bytes of their bodies in both directions."""
    with servers.Proxy(server.endpoint) as proxy:
        transfer(server, command, store, proxy.url)
        return proxy.traffic()


def fetch_and_open(server: Server, folder: Path) -> None:
    transfer(server, "fetch", folder)
    release = open_store(folder).release("bench")
    shard = release.shard(release.held()[0])
    release.blob(shard.variants[0].built.digest, shard.target)


def extract(download: list[str], folder: Path) -> None:
    """The baseline: unpack the archive as it arrives."""
    with subprocess.Popen(download, stdout=subprocess.PIPE, env=environment()) as stream:
        subprocess.run(["tar", "-xz", "-C", folder], stdin=stream.stdout, check=True)
    if stream.returncode:
        sys.exit(f"{download[0]} failed")


def compare_fetches(title: str, server: Server, work: Path, scratch: Path, rounds: int) -> None:
    transfer(server, "push", work / "first/store")
    downloads = {archive: server.upload(work / archive) for archive in ARCHIVES}
    requests, size = traffic(server, "fetch", scratch / "site")
    shards = open_store(scratch / "site").release("bench").contents().shards
    ours = [variant.built.digest for shard in shards for variant in shard.variants]
    extract(downloads["binaries.tar.gz"], scratch)
    if set(ours) != {
        f"sha256:{hashlib.sha256(it.read_bytes()).hexdigest()}" for it in scratch.glob("triton/*/*.hsaco")
    }:
        sys.exit(f"{title}: our code objects differ from the baseline's")
    contenders = {"ours": partial(fetch_and_open, server)} | {it: partial(extract, downloads[it]) for it in ARCHIVES}
    # Nothing is deleted between rounds, since that would slow down the next extraction.
    kept = {name: lambda _, it=it: it(Path(tempfile.mkdtemp(dir=scratch))) for name, it in contenders.items()}
    times, _ = timed(kept, rounds)
    print(f"{title}, {len(ours):,} variants: {spread(times['ours'])}, {size:,} bytes, {requests} requests")
    for archive in ARCHIVES:
        speed, theirs = (
            statistics.median(times[archive]) / statistics.median(times["ours"]),
            (work / archive).stat().st_size,
        )
        print(
            f"  {archive}: {spread(times[archive])}: {speed:.1f}x; {theirs:,} bytes: {theirs / size:.1f}x", flush=True
        )


def count_edit(server: Server, runner: Path, work: Path, scratch: Path) -> None:
    transfer(server, "push", work / "first/store")
    transfer(server, "fetch", scratch / "site")
    pushed, fetched = traffic(server, "push", runner / "store")[1], traffic(server, "fetch", scratch / "site")[1]
    print(f"  one kernel edited, on the {runner.name} runner: push {pushed:,} bytes, fetch {fetched:,}", flush=True)


def describe_edit(name: str, work: Path) -> None:
    old, new = (open_store(work / runner / "store").release("bench") for runner in ("first", "same"))
    (shard,) = (new.shard(ref) for ref in set(new.held()) - set(old.held()))
    (pack,) = set(new.layout[shard.target]) - set(old.layout[shard.target])
    code, packed = sum(it.built.size for it in shard.variants), (work / "same/store/packs" / pack).stat().st_size
    print(f"{name}: the edited kernel has {code:,} bytes of code, {packed:,} packed; the root {len(new.root_bytes):,}")


def measure(name: str, work: Path, rounds: int) -> None:
    describe_edit(name, work)
    for start in (s3, registry):
        for runner in ("same", "fresh"):
            with tempfile.TemporaryDirectory() as folder, start(scratch := Path(folder)) as server:
                if runner == "same":
                    compare_fetches(f"{name} from {server.name}", server, work, scratch, rounds)
                count_edit(server, work / runner, work, scratch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of: {', '.join(SUITES)}. Default: all.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--objects", type=int, help=f"default: {OBJECTS}")
    parser.add_argument("--work", type=Path, help="keep the compiled kernels here, for the next run")
    options = parser.parse_args()
    if missing := [tool for tool in ("minio", "docker-registry", "oras") if not servers.find_tool(tool)]:
        sys.exit(f"this needs {', '.join(missing)} on PATH or in .tools, where .ci/run installs them")
    os.environ.update(servers.CREDENTIALS, AWS_EC2_METADATA_DISABLED="true")
    with tempfile.TemporaryDirectory() as default:
        for name in options.suites or SUITES:
            work = (options.work or Path(default)).absolute() / name
            objects = options.objects or OBJECTS[name]
            if not (work / f"prepared-{objects}").exists():
                prepare(work, SUITES[name], objects)
            measure(name, work, options.rounds)
