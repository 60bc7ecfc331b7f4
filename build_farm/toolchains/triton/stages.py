"""Running a back end's stages, less those whose input this build has seen before.

Many variants reach the same IR: a constexpr may be unused, or only name the kernel. Stages are functions of
their input and the options, so what they gave once is kept in a folder that one template's workers share.
"""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import zstandard
from msgspec import Struct

from build_farm._atomic import write_atomically

Metadata = dict[str, Any]
Stage = Callable[[Any, Metadata], Any]

# A key picks one of this many files, and replaces what that held. So the folder cannot grow without end.
_SLOTS = 2**14
_ENTRY_POINT = re.compile(r"tt\.func public @([A-Za-z_]\w*)\(", re.ASCII)
# No IR holds this character unescaped.
_NAME = "\0"
# Lowering also sets LLVM up for code generation, so a process must have lowered once with these settings.
_prepared: set[str] = set()


class _StageOutput(Struct):
    key: str
    output: bytes
    # What the stages added.
    metadata: Metadata


class Lowering:
    """One variant's way from the front end's module to a code object."""

    def __init__(self, module: Any, stages: Mapping[str, Stage], metadata: Metadata, settings: str) -> None:
        """`settings` describes all that a stage reads beside its input."""
        self.module = module
        self.metadata = metadata
        self.ran_back_end = False
        self._stages = dict(stages)
        self._settings = settings
        self._new: list[_StageOutput] = []

    def simplify(self) -> str:
        """Run the stages that inline and fold. Returns a digest of all that the rest depend on."""
        # A Gluon kernel is not inlined before `ttgir`.
        self.module = self._run(self.module, until="ttir" if "ttir" in self._stages else "ttgir")
        text = self.module.str_nodebug()
        entry_point = _ENTRY_POINT.search(text)
        # The name is left out only where it does nothing but name the entry point.
        self._name = entry_point[1] if entry_point and text.count(f"@{entry_point[1]}") == 1 else _NAME
        self._nameless = self._without_name(text)
        return self._key(text)

    def finish(self, folder: str, scope: str, keep_ir: Callable[[str, str], None]) -> bytes:
        """Run the rest. Outputs are shared, through `folder`, within one `scope`."""
        self._folder = folder

        def lower() -> bytes:
            return self._without_name(self._run(self.module, until="llir")).encode()

        def assemble() -> bytes:
            return bytes(self._run(text, until=list(self._stages)[-1]))

        text = self._once(self._key(scope + self._nameless), lower, self._settings in _prepared).decode()
        text = text.replace(f"@{_NAME}", f"@{self._name}")
        _prepared.add(self._settings)
        self._skip(until="llir")
        keep_ir("ll", text)
        code = self._once(self._key(scope + text), assemble)
        # A compiler may print an error and go on. That must be seen again by every variant that it concerns.
        if not os.fstat(2).st_size:
            for kept in self._new:
                self._write(kept)
        return code

    def _run(self, module: Any, until: str) -> Any:
        for stage in self._skip(until):
            module = stage(module, self.metadata)
        return module

    def _skip(self, until: str) -> list[Stage]:
        names = list(self._stages)
        return [self._stages.pop(name) for name in (names[: names.index(until) + 1] if until in names else ())]

    def _once(self, key: str, work: Callable[[], bytes], may_reuse: bool = True) -> bytes:
        if may_reuse and (kept := self._read(key)):
            self.metadata |= kept.metadata
            return kept.output
        self.ran_back_end = True
        before = dict(self.metadata)
        output = work()
        added = {
            name: value for name, value in self.metadata.items() if name not in before or value is not before[name]
        }
        self._new.append(_StageOutput(key, output, added))
        return output

    def _without_name(self, text: str) -> str:
        return re.sub(rf"@{self._name}(?![\w.$-])", f"@{_NAME}", text)

    def _key(self, text: str) -> str:
        return hashlib.sha256(f"{self._settings}\n{text}".encode(errors="surrogatepass")).hexdigest()[:32]

    def _path(self, key: str) -> str:
        return f"{self._folder}/{int(key[:8], 16) % _SLOTS}"

    def _read(self, key: str) -> _StageOutput | None:
        with suppress(OSError, zstandard.ZstdError, msgspec.DecodeError), open(self._path(key), "rb") as file:
            kept = msgspec.msgpack.decode(zstandard.decompress(file.read()), type=_StageOutput)
            return kept if kept.key == key else None
        return None

    def _write(self, kept: _StageOutput) -> None:
        # A full disk, or metadata that is not plain data, costs only the saving.
        with suppress(OSError, TypeError, OverflowError):
            data = zstandard.compress(msgspec.msgpack.encode(kept), 1)
            write_atomically(self._path(kept.key), data)
