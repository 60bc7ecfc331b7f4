"""The part of the toolchain contract that is the same for every C++ compiler."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import ClassVar, NamedTuple

import msgspec
from msgspec.structs import replace

from build_farm.elf import InvalidObjectError, read_object
from build_farm.model.arguments import Constant
from build_farm.model.encoding import fingerprint
from build_farm.model.errors import Problem
from build_farm.model.manifest import Entry, KernelEntry
from build_farm.model.variants import Failed
from build_farm.toolchains.base import Binding, Compiled, Compiler, Ir, Job, KeepIr
from build_farm.toolchains.cpp.expand import Expander
from build_farm.toolchains.cpp.includes import ROOT, Place
from build_farm.toolchains.cpp.launches import launch_of
from build_farm.toolchains.cpp.sandbox import Sandbox
from build_farm.toolchains.cpp.unit import FUNCTION_FILE, Source, instance, unit

_MAX_ERRORS, _MAX_LINE = 3, 400
# A diagnostic of clang, lld, NVRTC or ptxas, but no line of the source that one quotes.
_ERROR = re.compile(
    r"^(?!\s|\d+ \||\S+ (?:warning|note)\b)(?:.*?[:;] |ptxas )?(?:\w+ )?(?:error|ERROR|fatal) *(?:#\S+)?: .*", re.M
)
_NOT_FOUND = re.compile(r"file not found|cannot open source file")


class Output(NamedTuple):
    """A code object, the kernel's symbol in it, and the mangled name that holds the kernel's type."""

    code: bytes
    symbol: str
    probe: str


class CppCompiler(Compiler):
    toolchain: ClassVar[str]
    # The headers that it includes before every source.
    implicit: ClassVar[tuple[str, ...]] = ()
    # Flags that would let the result depend on more than the key, each with the remedy.
    refused_flags: ClassVar[dict[str, str]] = {
        r"-I|--include-(path|directory)|-i(system|quote|dirafter)": "list the folder under `include`",
        r"--?(pre-)?include|-imacros": "include the header in the source",
        r"@|(?!-D|--define-macro).*/": "remove it, since that file would not be in the cache's key",
        r"--offload-arch|--?(cuda-)?gpu-arch|-arch|-mcpu": "list the architecture under `targets`",
    }

    # The same for code. Sources are copied as text, which would change a binary file.
    refused_code: ClassVar[dict[str, str]] = {r"#[ \t]*embed\b": "write the data as an array in a header"}

    @abstractmethod
    def header_folders(self) -> list[Place]:
        """Where it looks for headers, after the entry's folders."""

    @abstractmethod
    def run(self, sandbox: Sandbox, source: Source, text: str, function: str) -> Output | Failed:
        """Compile the translation unit `text`, with an instance of `function`."""

    def owns(self, entry: Entry) -> bool:
        return True

    def expand(self, entry: KernelEntry) -> list[Binding]:
        assert entry.cpp is not None
        refused = []
        for flag in entry.cpp.flags[self.target.backend]:
            remedies = (remedy for pattern, remedy in self.refused_flags.items() if re.match(pattern, flag.value))
            if remedy := next(remedies, None):
                cause = f"unsupported flag `{flag.value}`"
                refused.append(Problem.of("unsupported", flag.at, cause, remedy, value=flag.value))
        try:
            expander = Expander(entry, self.target, self.toolchain, self.header_folders(), self.implicit)
            binding = expander.expand()
            refused += expander.unsupported(self.refused_code)
        except OSError as error:
            cause = f"{error.filename} cannot be read: {error.strerror}"
            binding = Binding(problems=(Problem.of("unreadable", entry.kernel_at, cause, "check the file"),))
        return [replace(binding, problems=(*refused, *binding.problems))]

    def front_end(self, job: Job, keep_ir: KeepIr) -> Ir:
        # The identity covers all that a compile can read, so a cached result needs no compiler to confirm it.
        return Ir(fingerprint(job.source, job.specialization), partial(self._compile, job))

    def _compile(self, job: Job) -> Compiled | Failed:
        source, backend = msgspec.convert(job.context, Source), self.target.backend
        arguments = reversed(job.specialization.arguments)
        pairs = reversed(list(zip(reversed(source.keys), arguments, strict=False)))
        config = {name: argument.value for name, argument in pairs if isinstance(argument, Constant)}
        function = instance(source.function, config, backend)
        system = [folder for folder in self.header_folders() if not folder.name]
        try:
            sandbox = Sandbox.of(source, job.files, system, self.implicit)
            if isinstance(sandbox, Failed):
                return sandbox
            output = self.run(sandbox, source, unit(source, config, backend), function)
            if isinstance(output, Failed):
                return output
            entry_point = read_object(output.code).entry_points.get(output.symbol)
        except OSError as error:
            return Failed("machine", str(error), str(error), "check the compiler, and TMPDIR", cacheable=False)
        except InvalidObjectError as error:
            message = f"the compiler's output cannot be used: {error}"
            return Failed("compile", message, message, "remove any of `flags` that changes the kind of output")
        if entry_point is None:
            message = f"`{function}` is not a __global__ function"
            return Failed("compile", message, message, "name a kernel in `function`")
        launch = launch_of(output.symbol, output.probe, entry_point.arguments, source, job.specialization)
        return launch if isinstance(launch, Failed) else Compiled(output.code, launch)


def failure_in(log: str, command: Sequence[str]) -> Failed | None:
    """Return the errors that a compiler printed, if any. All that it printed goes to the job's log."""
    log = re.sub(rf"(?<![\w./])(\./)*({re.escape(ROOT)}(?=/))?", "", log)
    print(*command, f"\n{log}")
    errors = list(dict.fromkeys(line[:_MAX_LINE] for line in _ERROR.findall(log)))[:_MAX_ERRORS]
    if not errors:
        return None
    if _NOT_FOUND.search(errors[0]):
        remedy = "add its folder to `include`; if macros compose its name, also include it inside `#if 0`"
    elif errors[0].startswith(FUNCTION_FILE):
        remedy = "check `function`, and the values that fill its braces"
    elif re.search(r"un(known|recognized|supported) (option|argument)", errors[0]):
        remedy = "check `flags`; write `flags: {hip: [...], cuda: [...]}` if the compilers differ"
    else:
        remedy = "fix the source, or exclude this config"
    return Failed("compile", "\n".join(errors), errors[0], remedy)
