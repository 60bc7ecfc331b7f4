"""The processes and threads of one build: started when first needed, and again if they die."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

from msgspec.structs import replace

from build_farm.model.errors import NotImportableError, UsageError
from build_farm.toolchains.base import Installation
from build_farm.toolchains.registry import toolchain_named
from build_farm.workers import protocol
from build_farm.workers.import_order import import_steps
from build_farm.workers.local_cache import LocalCache
from build_farm.workers.processes import EndedError, Process, Zygote
from build_farm.workers.protocol import Env, Site

T = TypeVar("T")

TRIES = 3
MOST_IDLE_TEMPLATES = 32
_START_SECONDS, _LEAST_TIMEOUT = 300, 60

# A site without its imports, and the imports so far.
_Prefix = tuple[Site, tuple[str, ...]]


class ClosedError(Exception):
    """The build is being stopped."""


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
    def __init__(
        self, jobs: int, timeout: float = 0, *, cached: bool = True, local_cache: LocalCache | None = None
    ) -> None:
        """The pool opens the local cache and trims it at the end, unless it is given one."""
        self.jobs = jobs
        # For one import, or one step of a trace. Importing torch from a cold disk outlasts a short compile timeout.
        self.timeout = max(timeout, _LEAST_TIMEOUT)
        self.threads = ThreadPoolExecutor(jobs, "build-farm")
        self._background = ThreadPoolExecutor(1)
        self.local_cache = local_cache or LocalCache(enabled=cached)
        self._owns_cache = local_cache is None
        self._closed = False
        self._lock = threading.Lock()
        self._starting: defaultdict[Hashable, threading.Lock] = defaultdict(threading.Lock)
        self._started: list[Zygote] = []
        self._zygotes: dict[Hashable, Zygote] = {}
        self._installations: dict[tuple[Env, str], Installation] = {}
        self._templates: dict[_Prefix, Process] = {}
        self._failures: dict[_Prefix, Exception] = {}
        self._steps: dict[Site, _Prefix] = {}
        # How many sites start with each prefix.
        self._users: Counter[_Prefix] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
        for zygote in self._started:
            zygote.close()
        for threads in (self.threads, self._background):
            threads.shutdown(cancel_futures=True)
        for template in self._templates.values():
            template.forget()
        if self._owns_cache:
            self.local_cache.trim()

    def installation(self, env: Env, toolchain: str) -> Installation:
        with self._lock_for((env, toolchain)):
            if (env, toolchain) not in self._installations:
                self._installations[env, toolchain] = self.local_cache.installation(env, toolchain_named(toolchain))
            return self._installations[env, toolchain]

    def located(self, site: Site) -> Site:
        """Add where the site's external compiler is, since workers lack the user's PATH. Raises NoCompilerError."""
        external = [name for name in site.toolchains if toolchain_named(name).is_external]
        return replace(site, tools=self.installation(site.env, external[0]).tools) if external else site

    def expect(self, sites: Iterable[Site]) -> None:
        """Name sites before their first use, so that those whose imports start alike share a process for that part."""
        with self._lock_for(Site):
            for site in set(sites) - self._steps.keys():
                base, steps = self._steps[site] = _base(site), import_steps(site, hoisted=True)
                self._users.update((base, steps[:count]) for count in range(len(steps) + 1))

    def template(self, site: Site) -> Process:
        """A process that has imported the site's modules. Raises NotImportableError or EndedError."""
        self.expect([site])
        base, steps = self._steps[site]
        try:
            return retried(lambda: self._template(base, steps))
        except NotImportableError:
            # A circular import may work in one order only, and the error should name the entry's own module.
            return retried(lambda: self._template(base, import_steps(site, hoisted=False)))

    def worker(self, site: Site) -> Process:
        return retried(lambda: self.template(site).fork())

    def ask(self, site: Site, request: protocol.Request, reply: type[T]) -> T:
        """Ask a worker of its own, so that the request leaves no trace in any other."""

        def attempt() -> T:
            worker = self.worker(site)
            try:
                return worker.ask(request, reply, self.timeout)
            finally:
                worker.end()

        return retried(attempt)

    def _template(self, base: Site, steps: tuple[str, ...]) -> Process:
        with self._lock_for(key := (base, steps)):
            if key in self._failures:
                raise self._failures[key]
            if key not in self._templates or not self._templates[key].alive:
                self._end_idle_templates()
                try:
                    self._templates[key] = self._start_template(base, steps)
                except (NotImportableError, EndedError) as error:
                    if not (isinstance(error, EndedError) and error.from_outside):
                        self._failures[key] = error
                    raise
            return self._templates[key]

    def _start_template(self, base: Site, steps: tuple[str, ...]) -> Process:
        shared = [
            count for count in range(len(steps)) if self._users[base, steps[:count]] > max(self._users[base, steps], 1)
        ]
        template = (self._template(base, steps[: shared[-1]]) if shared else self._zygote(base)).fork()
        try:
            if not shared:
                template.ask(protocol.Enter(base), type(None), self.timeout)
            for module in steps[shared[-1] if shared else 0 :]:
                template.ask(protocol.Import(module), type(None), self.timeout)
        except NotImportableError:
            template.end()
            raise
        return template

    def _end_idle_templates(self) -> None:
        """A manifest may have hundreds of sites. A template that is needed after all is started again."""
        idle = [template for template in list(self._templates.values()) if template.alive and not template.children]
        for template in idle[: -max(MOST_IDLE_TEMPLATES, 2 * self.jobs)]:
            template.end()

    def _lock_for(self, key: Hashable) -> threading.Lock:
        with self._lock:
            if self._closed:
                raise ClosedError
            return self._starting[key]

    def _zygote(self, site: Site) -> Zygote:
        with self._lock_for(key := (site.env, site.toolchains)):
            if key not in self._zygotes or not self._zygotes[key].alive:
                with self._lock:
                    if self._closed:
                        raise ClosedError
                    self._started.append(zygote := Zygote(dict(site.env)))
                    # Hash the compiler while the zygote imports it, and entries are expanded.
                    self._background.submit(self.installation, site.env, site.toolchains[0])
                try:
                    zygote.ask(protocol.Preload(site.toolchains), type(None), _START_SECONDS)
                except EndedError as ended:
                    raise ended if ended.from_outside else _cannot_start(ended) from None
                self._zygotes[key] = zygote
            return self._zygotes[key]


def _base(site: Site) -> Site:
    return replace(site, setup=(), traces=False, module="")


def _cannot_start(ended: EndedError) -> UsageError:
    return UsageError(
        f"starting the compiler {ended.describe(_START_SECONDS)}\nCheck the install, and the manifest's `env`."
    )
