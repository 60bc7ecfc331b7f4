"""From what a compiler printed, and how it ended, to a failure that says why."""

import errno
import mmap
import os
import re
import shutil
import signal
import tempfile

import msgspec

from build_farm.model.variants import Failed

_MAX_LOG_BYTES = 32 * 2**20
_MAX_LINES, _MAX_LINE = 3, 400
# An IR dump of megabytes may follow the cause, and no line of it starts like these.
_ERROR = re.compile(
    r"""^(?:.*LLVM ERROR: |(?:[^"\n]*|\S.*: (?:fatal )?)error: |\S.*Assertion .* failed|UNREACHABLE).*""", re.M
)
_SUSPECT = re.compile(rb"LLVM ERROR: |error: |Assertion |UNREACHABLE")
_ECHOES = ("Failures have been detected while processing", "target emulation unknown")
_NO_MEMORY = re.compile(
    r"^.{0,200}(bad_alloc|out of memory|Allocation failed|[Cc]annot allocate memory|MemoryError"
    r"|Memory allocation failure|failed to map segment).*",
    re.M,
)
_MACHINE_ERRORS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EIO,
    errno.EMFILE,
    errno.ENFILE,
    errno.EFBIG,
    errno.EAGAIN,
    errno.EROFS,
)
_MACHINE_ERROR = re.compile(
    "|".join(
        [*map(os.strerror, _MACHINE_ERRORS), "killed by SIGBUS", "killed by SIGXFSZ", "No usable temporary directory"]
    )
)
# With less room than this, a tool may have failed to write a temporary file without saying so.
_LEAST_FREE_BYTES = 2 * 2**20
_AVOID = "change the config, or exclude it for this target"
# Kept IR travels inside a job's log, between these marks.
_KEPT = re.compile(r"\0ir\.(\w+)\n([^\0]*)(?:\0end\n)?")


def keep_ir(suffix: str, text: str) -> None:
    """Write IR to this process's Python log, between marks."""
    os.write(1, f"\0ir.{suffix}\n{text}\0end\n".encode(errors="backslashreplace"))


def split_log(log: str) -> tuple[str, dict[str, str]]:
    """What was printed, and the IR that was kept, by file suffix, in the order of the stages."""
    return _KEPT.sub("", log), dict(_KEPT.findall(log))


def read_log(descriptor: int) -> str:
    """The text of a log. Of a long one: its start, its end, and every line in between that may report an error."""
    size, half = os.fstat(descriptor).st_size, _MAX_LOG_BYTES // 2
    if size <= _MAX_LOG_BYTES:
        return os.pread(descriptor, size, 0).decode(errors="replace")
    with mmap.mmap(descriptor, size, prot=mmap.PROT_READ) as log:
        lines: list[bytes] = []
        position = half - _MAX_LINE
        while len(lines) < _MAX_LINES and (match := _SUSPECT.search(log, position)):
            start = max(log.rfind(b"\n", 0, match.start()) + 1, match.start() - _MAX_LINE // 2)
            line = log[start : match.end() + _MAX_LINE].partition(b"\n")[0]
            lines += [line] if error_lines(line.decode(errors="replace")) else []
            position = match.end()
        return b"\n".join([log[:half], b"[...]", *lines, b"[...]", log[-half:]]).decode(errors="replace")


def error_lines(native: str) -> list[str]:
    lines: dict[str, None] = {}
    for match in _ERROR.finditer(native):
        line = re.sub(r"<unknown>:0(:0)?: |^\S+:\d+:\d+: ", "", match[0])
        # Keep an assertion's file and condition, and drop the C++ signature between them.
        line = re.sub(r"^\S+: (?:\S*/)?(\S+:\d+): .*: (Assertion )", r"\1: \2", line)
        if not any(echo in line for echo in _ECHOES):
            lines[line[:_MAX_LINE]] = None
        if len(lines) == _MAX_LINES:
            break
    return list(lines)


def _cause(line: str) -> str:
    """The line without what differs between two variants that fail for one reason."""
    return re.sub(r"0x[0-9a-f]+|\bt\d+\b|in function @\S+ [^:]*", "_", line)


def unreported_error(native: str) -> Failed | None:
    """Some compilers print an error, and go on to return a binary that lacks the operation."""
    lines = error_lines(native)
    return Failed("compile", "\n".join(lines), _cause(lines[0]), _AVOID) if lines else None


def explain(failure: Failed, native: str, memory_bytes: int) -> Failed:
    """Exceptions such as "PassManager::run failed" leave the real message on descriptor 2."""
    if match := _NO_MEMORY.search(f"{failure.message}\n{native[:100_000]}" if failure.kind != "source" else ""):
        return out_of_memory(match[0], memory_bytes)
    if printed := unreported_error(native):
        return msgspec.structs.replace(
            printed, kind=failure.kind, skippable=failure.skippable, cacheable=failure.cacheable
        )
    return msgspec.structs.replace(failure, remedy=failure.remedy or _AVOID)


def out_of_memory(line: str, memory_bytes: int) -> Failed:
    cause = f"ran out of memory at the cap of {memory_bytes / 2**30:g} GiB"
    return Failed("memory", f"{cause}: {line[:_MAX_LINE]}", cause, "raise --memory, or unroll less", cacheable=False)


def timed_out(seconds: float) -> Failed:
    cause = f"did not finish within the timeout of {seconds:g} s"
    return Failed("timeout", cause, cause, "raise --timeout, or use smaller tiles and fewer stages", cacheable=False)


def ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by {next((s.name for s in signal.Signals if s == -code), f'signal {-code}')}"


def died(code: int, native: str, python: str, memory_bytes: int) -> Failed:
    if match := _NO_MEMORY.search(f"{native[:100_000]}\n{split_log(python)[0][-2000:]}"):
        return out_of_memory(match[0], memory_bytes)
    how = f"the compiler {ending(code)}"
    if code == -signal.SIGKILL:
        cause = f"{how} on every try, as happens when the machine runs out of memory"
        return Failed("memory", cause, cause, "run fewer jobs at once, with -j", cacheable=False)
    lines = error_lines(native) or [line[:_MAX_LINE] for line in native.strip().splitlines()[-1:]]
    return Failed("crash", "\n".join([*lines, how]), _cause(lines[0]) if lines else how, _AVOID)


def machine_fault(failure: Failed, log: str) -> Failed | None:
    """The failure as a fault of the machine, if it may be one: such a failure is never cached or dropped."""
    folder = tempfile.gettempdir()
    if match := _MACHINE_ERROR.search(f"{failure.message}\n{split_log(log)[0]}"):
        cause = match[0]
    elif failure.kind in ("compile", "crash") and shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        cause = f"{folder} is full"
    else:
        return None
    remedy = f"free space in {folder}, or set TMPDIR, and check the process's limits"
    return Failed("machine", f"{cause}\n{failure.message}", cause, remedy, cacheable=False)
