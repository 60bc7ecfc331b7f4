"""Fetching a release from MinIO on loopback, beside a parallel boto3 download of the same kernels' Triton cache."""

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
from botocore.config import Config

from benchmarks import workloads
from benchmarks.contenders import Builders
from benchmarks.measuring import contest, run
from tests.support import servers

BUCKET = "bench"
THREADS = 16


def download(folder: Path) -> int:
    """The baseline, in a process of its own. Returns the number of code objects."""
    client = boto3.client("s3", config=Config(max_pool_connections=THREADS))

    def one(key: str) -> bool:
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(client.get_object(Bucket=BUCKET, Key=key)["Body"].read())
        return key.endswith(".hsaco")

    pages = client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix="triton/")
    with ThreadPoolExecutor(THREADS) as threads:
        return sum(threads.map(one, (item["Key"] for page in pages for item in page.get("Contents", ()))))


def prepare(work: Path, count: int) -> None:
    """Compile the kernels both ways, and upload both. It is the slow part, so `work` keeps it."""
    builders = Builders(workloads.small(count).write_manifest(work / "bench.yaml"))
    if builders.ours(work) != builders.pool(work):
        sys.exit("our code objects differ from the baseline's")
    client = boto3.client("s3", config=Config(max_pool_connections=THREADS))
    if not client.list_buckets()["Buckets"]:
        client.create_bucket(Bucket=BUCKET)

    def upload(path: Path) -> None:
        client.put_object(Bucket=BUCKET, Key=str(path.relative_to(work)), Body=path.read_bytes())

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(upload, work.glob("triton/*/*")))
    run("build_farm", "push", "bench", "--store", work / "store", "--to", f"s3://{BUCKET}/farm", "--json")
    (work / f"prepared-{count}").touch()


def ours(folder: Path, **variables: str) -> int:
    command = ("fetch", "bench", "--from", f"s3://{BUCKET}/farm", "--store", folder / "store", "--json")
    return int(run("build_farm", *command, **variables)["moved"])


def measure(work: Path, count: int, rounds: int) -> None:
    os.environ.update(servers.CREDENTIALS, AWS_EC2_METADATA_DISABLED="true")
    (work / "minio").mkdir(parents=True, exist_ok=True)
    with servers.minio(work / "minio") as endpoint:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        if not (work / f"prepared-{count}").exists():
            prepare(work, count)
        with servers.Proxy(endpoint) as proxy, tempfile.TemporaryDirectory() as folder:
            ours(Path(folder), AWS_ENDPOINT_URL=proxy.url)
            requests, size = proxy.traffic()
        sizes = [path.stat().st_size for path in work.glob("triton/*/*")]
        theirs = f"the cache has {len(sizes):,} files, {sum(sizes):,} bytes"
        print(
            f"fetch of {count:,}: {requests} requests, {size:,} bytes; {theirs}: {sum(sizes) / size:.0f}x", flush=True
        )
        if rounds:
            contest(f"fetch of {count:,}", ours, "boto3", lambda to: run("benchmarks.fetch", "--download", to), rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="the baseline takes minutes for each")
    parser.add_argument("--objects", type=int, default=10_000)
    parser.add_argument("--work", type=Path, help="keep the kernels and the server's files here, for the next run")
    parser.add_argument("--download", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.download:
        print(json.dumps(download(options.download)))
    elif not servers.find_tool("minio"):
        sys.exit("this needs `minio` on PATH or in .tools/s3/bin, where .ci/run installs it")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            measure((options.work or Path(scratch)).absolute(), options.objects, options.rounds)
