"""Files of host code behind the toolchain contract."""

import os
from collections.abc import Mapping
from pathlib import Path

from build_farm.model.abi import HostFiles
from build_farm.model.encoding import fingerprint
from build_farm.model.errors import Problem
from build_farm.model.manifest import CaptureEntry, Entry, FilesEntry
from build_farm.model.variants import Failed, Kernel, Origin, Specialization
from build_farm.toolchains.base import SOURCE_CHANGED, Binding, Bound, Compiler, Ir, Job, KeepIr
from build_farm.toolchains.host.capture import capture
from build_farm.toolchains.host.files import as_output, listed
from build_farm.trace.recipes import abi_versions


class HostCompiler(Compiler):
    def owns(self, entry: Entry) -> bool:
        return True

    def expand(self, entry: FilesEntry | CaptureEntry) -> list[Binding]:
        if isinstance(entry, CaptureEntry):
            return [_capture_binding(entry)]
        try:
            source = fingerprint(entry.folder, listed(_read(entry.files)))
        except OSError as error:
            cause = f"cannot read {error.filename}: {error.strerror}"
            remedy = "restore the file, or record again"
            return [Binding(problems=(Problem.of("unreadable", entry.kernel_at, cause, remedy, file=error.filename),))]
        requires = dict(sorted(entry.requires.items()))
        specialization = Specialization((), {"folder": entry.folder} | requires)
        bound = Bound(specialization, Origin(entry.name, requires, entry.kind), entry.at)
        files = {name: os.path.abspath(path) for name, path in entry.files.items()}
        return [Binding(Kernel("host", "host-code", entry.folder, source, (), {}), (bound,), files=files)]

    def front_end(self, job: Job, keep_ir: KeepIr) -> Ir | Failed:
        if job.capture:
            return capture(job, job.capture, self.tracer, self.watch)
        requires = dict(job.specialization.options)
        try:
            contents = _read(job.files)
        except OSError:
            return SOURCE_CHANGED
        launch = HostFiles(folder=requires.pop("folder"), files=listed(contents), requires=requires)
        if fingerprint(launch.folder, launch.files) != job.source:
            return SOURCE_CHANGED
        return Ir(fingerprint(launch), lambda: as_output(launch, contents))


COMPILER = HostCompiler


def _capture_binding(entry: CaptureEntry) -> Binding:
    """Nothing is imported or compiled to plan a capture. What it reads is checked when its job runs."""
    module, _, function = entry.kernel.rpartition(":")
    source = fingerprint(entry.kernel, entry.call, entry.capture, entry.modules, entry.native_ops)
    origin = Origin(entry.name, abi_versions(), entry.kind)
    bound = Bound(Specialization((), abi_versions()), origin, entry.at)
    return Binding(Kernel("host", module, function, source, (), {}), (bound,))


def _read(files: Mapping[str, str]) -> dict[str, bytes]:
    return {name: Path(path).read_bytes() for name, path in files.items()}
