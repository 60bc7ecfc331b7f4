"""Reads the names of a kernel's parameters from its declaration, since a code object does not hold them."""

import re
from collections.abc import Iterable

from build_farm.model.cpp_names import split_list

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_NAMED = re.compile(r"(?P<type>[^#]*[\s*&>])(?P<name>[A-Za-z_]\w*)\s*(\[[^\]]*\]\s*)*")
_QUALIFIERS = {"const", "volatile", "struct", "enum", "class", "typename", "__restrict__", "__restrict"}
_KEYWORDS = _QUALIFIERS | {"bool", "char", "short", "int", "long", "signed", "unsigned", "float", "double"}


def code_in(text: str) -> str:
    """Blank out comments and strings, and keep the lines where they are."""
    return _COMMENT_OR_STRING.sub(lambda match: " " + "\n" * match[0].count("\n"), text)


def parameter_names(function: str, texts: Iterable[str]) -> tuple[str, ...] | None:
    """Return the names in every `__global__` declaration of `function`. None unless all of them agree."""
    declaration = re.compile(rf"\b__global__\b[^;{{}}]*?\b{re.escape(function)}\s*\(([^;{{}}]*)\)\s*[{{;]")
    codes = (code_in(text) for text in texts if function in text)
    declared = {tuple(map(_name, split_list(parameters))) for code in codes for parameters in declaration.findall(code)}
    # A forward declaration need not name its parameters.
    named = [names for names in declared if all(names)]
    return named[0] if len(named) == 1 and len(set(map(len, declared))) == 1 else None


def _name(parameter: str) -> str:
    """Empty for a parameter that has no name, or that is a pack, a macro or conditional."""
    match = None if "..." in parameter or "#" in parameter else _NAMED.fullmatch(parameter.partition("=")[0])
    if match is None or match["name"] in _KEYWORDS or _QUALIFIERS.issuperset(match["type"].split()):
        return ""
    return match["name"]
