"""What decides whether captured files fit a process. The build and serving both compute it here, with no compiler."""

import codecs
import importlib.util
import os
import re
import shlex
import sysconfig
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from build_farm.model.capture import Recipe
from build_farm.model.encoding import digest_of
from build_farm.model.errors import listing
from build_farm.trace.commands import SOURCE_SUFFIXES, Command

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)
# An absolute path, alone or after a flag.
_PATH = re.compile(r"(^|^-[ILB]|^-isystem|[=,])/")
_ARCHITECTURE = re.compile(
    r"-(gencode|arch|-generate-code|-gpu-architecture|-offload-arch)(=|$)|arch=compute_|sm_\d+[af]?$"
)
_BEFORE_PATHS = ("-I", "-isystem", "-ccbin")
# The flags in make's built-in rules.
_IMPLICIT_VARIABLES = ("CFLAGS", "CPPFLAGS", "CXXFLAGS", "LDFLAGS", "LDLIBS")


def abi_versions() -> dict[str, str]:
    """What a native module is built against. It imports nothing, and gives no version for a missing torch."""
    versions = {"python": str(sysconfig.get_config_var("SOABI"))}
    with suppress(OSError, ValueError):
        if (spec := importlib.util.find_spec("torch")) and spec.origin:
            text = Path(spec.origin).with_name("version.py").read_text()
            (versions["torch"],) = re.findall(r"""(?m)^__version__ = ['"](.+)['"]""", text)
    return versions


def source_digest(data: bytes) -> str:
    """Hash a source, whichever line ends a checkout has."""
    return digest_of(data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n"))


def place_of(command: Command, root: Path) -> str | None:
    """Where inside `root` one of a command's `parts` compiles, if it does."""
    path = Path(command.project if command.is_build else command.output if command.sources else "/")
    return str(path.relative_to(root)) if path.is_relative_to(root) else None


def recipe_of(command: Command, root: Path) -> Recipe | None:
    """Describe one of a command's `parts`, if it compiles inside `root`. A build tool's file is read, and not run.

    A compile of the standard input has no recipe, since its source cannot be seen.
    """
    if (place := place_of(command, root)) is None or "-" in command.sources:
        return None
    words = list(command.words[1:])
    goals = tuple(word.replace(str(root), "") for word in command.operands if "=" not in word)
    if command.is_build:
        try:
            text = Path(command.build_file).read_text(errors="surrogateescape")
            words = [*_words_in(text), *_make_settings(command, text)]
        except (OSError, ValueError):
            return None
        command = command._replace(folder=command.project)
    folders = [word[2:] or after for word, after in zip(words, [*words[1:], ""], strict=True) if word.startswith("-I")]
    sources = [command.path(word) for word in words if word.endswith(SOURCE_SUFFIXES)]
    digests = {
        (os.path.basename(path), source_digest(data.replace(os.fsencode(root), b"")))
        for path, data in _with_headers(sources, list(map(command.path, folders)))
    }
    flags = (word for word in words if _is_flag(word, command))
    return Recipe(place, tuple(sorted(flags, key=_subject)), tuple(sorted(digests)), goals)


def recipe_difference(built: Recipe, wanted: Recipe, *, exact: bool) -> str:
    """Say why what one recipe made does not serve another. A header that this machine lacks is ignored.

    So, unless `exact`, is the list of architectures: the build has checked that there is code for the target.
    """
    if changed := [name for name, digest in wanted.sources if (name, digest) not in built.sources]:
        return f"{listing(changed, 4)} changed"
    flags = [[flag for flag in it.flags if exact or not _ARCHITECTURE.match(flag)] for it in (built, wanted)]
    old, new = map(Counter, flags)
    extra = [f"{verb} {listing(some, 6, ' ')}" for verb, some in (("has", new - old), ("lacks", old - new)) if some]
    if extra:
        return f"the command now {' and '.join(extra)}"
    moved = [now for before, now in zip(*flags, strict=True) if before != now]
    return f"the command now has {listing(moved, 6, ' ')} in that order" if moved else ""


def _subject(flag: str) -> str:
    """What a flag sets, as `-DN` does for `-DN=1` and `-UN`. The last on one subject wins, so their order counts."""
    plain = flag.replace("-U", "-D", 1).replace("no-", "", 1)
    subject = re.match(r"\w+=(-O|-[^=]*)?|-O|-[^=]*", plain)
    return subject[0] if subject else flag


def _make_settings(command: Command, makefile: str) -> Iterator[str]:
    """Yield `NAME=word` for each word of the variables that make takes from its arguments or its environment."""
    names = {*_IMPLICIT_VARIABLES, *re.findall(r"\$[({](\w+)", makefile)} if command.program != "ninja" else ()
    settings = {name: command.env[name] for name in names if name in command.env}
    settings |= (word.partition("=")[::2] for word in command.operands if "=" in word)
    for name, value in settings.items():
        yield from (f"{name}={word}" for word in value.split() if _is_flag(word, command))


def _is_flag(word: str, command: Command) -> bool:
    """Whether a word goes into the recipe. Paths and the compiler's name do not: they differ between machines."""
    return not (_PATH.search(word) or word in _BEFORE_PATHS or command._replace(words=(word,)).is_compiler)


def _words_in(build_file: str) -> list[str]:
    words = shlex.split(re.sub(r"[$\\]\n", " ", build_file).replace("$ ", "\0"), comments=True)
    return [word.replace("\0", " ") for word in words]


def _with_headers(sources: Sequence[str], folders: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    pending, seen = list(filter(os.path.isfile, sources)), set[str]()
    while pending:
        if (path := pending.pop()) not in seen:
            seen.add(path)
            yield path, (data := Path(path).read_bytes())
            for name in map(os.fsdecode, _INCLUDE.findall(data.removeprefix(codecs.BOM_UTF8))):
                places = (os.path.normpath(os.path.join(folder, name)) for folder in (os.path.dirname(path), *folders))
                pending += list(filter(os.path.isfile, places))[:1]
