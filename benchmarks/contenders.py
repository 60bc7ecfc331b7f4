"""The ways to build one manifest. Each returns the digests of its code objects, in the plan's order."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.measuring import output_of, run
from build_farm import api
from build_farm.manifest.reader import read_manifests


class Builders:
    def __init__(self, manifest: Path) -> None:
        self.manifest = manifest
        self.compiled = 0

    def ours(self, folder: Path, *flags: object) -> list[str]:
        """`folder` holds the store and all that the machine remembers, so an empty one makes the build cold."""
        command = ("build", self.manifest, "--store", folder / "store", "--json", *flags)
        report = run("build_farm", *command, XDG_CACHE_HOME=folder / "memory")
        self.compiled = report["compiled"]
        return [variant["digest"] for variant in report["variants"]]

    def ours_as_text(self, folder: Path) -> str:
        command = ("build", self.manifest, "--store", folder / "store")
        return output_of("build_farm", *command, XDG_CACHE_HOME=folder / "memory")

    def pool(self, folder: Path) -> list[str]:
        return self._plain(folder, self.jobs)

    def processes(self, folder: Path) -> list[str]:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            return [digest for (digest,) in threads.map(lambda job: self._plain(folder, [job]), self.jobs)]

    @cached_property
    def jobs(self) -> list[dict[str, Any]]:
        """What a baseline is handed for free, where we must plan and trace. Read it before a clock runs."""
        jobs = []
        for variant in api.plan(self.manifest).variants:
            names = (parameter.name for parameter in variant.kernel.parameters)
            arguments = dict(zip(names, variant.specialization.arguments, strict=True))
            job = {
                "kernel": str(variant.kernel),
                "target": variant.target.name,
                "types": {name: item for name, item in arguments.items() if isinstance(item, str)},
                "constants": {name: item.value for name, item in arguments.items() if not isinstance(item, str)},
                "options": variant.specialization.options,
            }
            jobs.append(job)
        return jobs

    @cached_property
    def _setting(self) -> tuple[tuple[str, ...], dict[str, str]]:
        (manifest,), _ = read_manifests([self.manifest])
        return manifest.python_path, manifest.entries[0].env

    def _plain(self, folder: Path, jobs: list[dict[str, Any]]) -> list[str]:
        path, env = self._setting
        variables = env | {"TRITON_CACHE_DIR": str(folder / "triton"), "TRITON_DISABLE_LINE_INFO": "1"}
        return list(run("benchmarks.warm_pool", given=[path, jobs], **variables))
