"""The processes and threads of one build: started when first needed, and again if they die."""

import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeVar

from build_farm.model.errors import UsageError
from build_farm.model.manifest import Entry
from build_farm.toolchains.base import Installation
from build_farm.toolchains.registry import toolchain_named
from build_farm.workers import protocol
from build_farm.workers.diagnosis import ending
from build_farm.workers.local_cache import LocalCache
from build_farm.workers.processes import EndedError, Process, Zygote
from build_farm.workers.protocol import Env

T = TypeVar("T")

TRIES = 3
_START_SECONDS = 300


class ClosedError(Exception):
    """The build is being stopped."""


def usable_cores() -> int:
    """The cores that this process may run on, capped by its container's CPU quota."""
    cores = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", f).read_text() for f in files).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def retried(attempt: Callable[[], T]) -> T:
    """Run again what was killed from outside: that says nothing about the kernel."""
    for _ in range(TRIES - 1):
        try:
            return attempt()
        except EndedError as ended:
            if not ended.from_outside:
                raise
    return attempt()


class Pool:
    def __init__(self, jobs: int) -> None:
        self.jobs = jobs
        self.threads = ThreadPoolExecutor(jobs, "build-farm")
        # What a template imports when it starts, since it was known to be importable before.
        self.loaded: defaultdict[protocol.Site, list[Entry]] = defaultdict(list)
        self.local_cache = LocalCache()
        self._closed = False
        self._lock = threading.Lock()
        self._starting: defaultdict[Hashable, threading.Lock] = defaultdict(threading.Lock)
        self._started: list[Zygote] = []
        self._zygotes: dict[Env, Zygote] = {}
        self._installations: dict[tuple[Env, str], Installation] = {}
        self._templates: dict[protocol.Site, Process] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
        for zygote in self._started:
            zygote.close()
        self.threads.shutdown(cancel_futures=True)
        for template in self._templates.values():
            template.forget()

    def installation(self, env: Env, toolchain: str = "triton") -> Installation:
        with self._lock_for((env, toolchain)):
            if (env, toolchain) not in self._installations:
                self._installations[env, toolchain] = self.local_cache.installation(env, toolchain) or self._described(
                    env, toolchain
                )
            return self._installations[env, toolchain]

    def template(self, site: protocol.Site) -> Process:
        with self._lock_for(site):
            if site not in self._templates or not self._templates[site].alive:
                self._templates[site] = retried(lambda: self._zygote(site.env).fork())
                self._templates[site].ask(protocol.Enter(site), type(None), _START_SECONDS)
                for entry in self.loaded[site]:
                    self._templates[site].ask(protocol.Load(entry), protocol.Loaded, _START_SECONDS)
            return self._templates[site]

    def worker(self, site: protocol.Site) -> Process:
        return retried(lambda: self.template(site).fork())

    def _lock_for(self, key: Hashable) -> threading.Lock:
        with self._lock:
            if self._closed:
                raise ClosedError
            return self._starting[key]

    def _described(self, env: Env, toolchain: str) -> Installation:
        found = toolchain_named(toolchain).installation(dict(env))
        self.local_cache.keep_installation(env, toolchain, found)
        return found

    def _zygote(self, env: Env) -> Zygote:
        with self._lock_for(env):
            if env not in self._zygotes or not self._zygotes[env].alive:
                with self._lock:
                    if self._closed:
                        raise ClosedError
                    self._started.append(zygote := Zygote(dict(env)))
                try:
                    zygote.ask(protocol.Ready(), type(None), _START_SECONDS)
                except EndedError as ended:
                    raise ended if ended.from_outside else _cannot_start(ended) from None
                self._zygotes[env] = zygote
            return self._zygotes[env]


def _cannot_start(ended: EndedError) -> UsageError:
    said = (ended.native + ended.python).strip().splitlines()
    why = said[-1] if said else "it timed out" if ended.code is None else f"it {ending(ended.code)}"
    return UsageError(
        f"the compiler cannot start: {why}\nA build needs Triton 3.6 to 3.9. Check the install, and the "
        "manifest's `env`."
    )
