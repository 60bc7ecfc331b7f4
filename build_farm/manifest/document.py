"""Parses one YAML file into nodes that know their lines.

The tree is built from the parser's events, because PyYAML's loaders keep the last of two equal keys,
expand aliases without bound, and read `1e-5` as text.
"""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from build_farm.manifest.fields import (
    MAX_DEPTH,
    MAX_DIGITS,
    MAX_KEYS,
    MAX_NODES,
    Fields,
    Mapping,
    Node,
    Scalar,
    Sequence,
    alternatives,
    check_limit,
    fatal,
    too_deep,
)
from build_farm.manifest.input_files import read_text
from build_farm.model.errors import ManifestError, Position, did_you_mean

MAX_BYTES = 4 * 2**20
MAX_EXPANDED_TEXT = 16 * 2**20

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_POINTER = re.compile(r"\*k?(?:bf|fp|f|i|u|int|uint|float|bfloat)\d\w*(?::\w+)*")
_WORDS: dict[str, Any] = {"": None, "~": None, "null": None, ".inf": float("inf"), ".nan": float("nan")}
_WORDS |= {"+.inf": float("inf"), "-.inf": float("-inf")}
_WORDS |= dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


def read_document(path: Path, fields: Fields) -> Node | None:
    """The file's tree, or None if it cannot be parsed."""
    try:
        text = _quote_pointers(read_text(path, MAX_BYTES), str(path), fields)
        return _Composer(str(path), text, fields).document()
    except ManifestError as error:
        fields.problems.extend(error.problems)
        return None


def _quote_pointers(text: str, file: str, fields: Fields) -> str:
    """Report each bare `*bf16`, which YAML takes for an alias, and quote it so that reading can go on."""
    anchors = set(re.findall(r"&([\w-]+)", text))
    # Quoted text and comments are matched only to be skipped.
    token = re.compile(rf"""(?<![^\s,:\[{{])(?:"(?:\\.|[^"\\\n])*+"|'[^'\n]*'|#.*|({_POINTER.pattern}))""")

    def quote(match: re.Match[str], number: int) -> str:
        if not match[1] or match[1][1:] in anchors:
            return match[0]
        cause = f"`{match[1]}` is not quoted, so YAML reads it as an alias"
        fields.error("syntax", Position(file, number), cause, f'did you mean "{match[1]}"?', value=match[1])
        return f'"{match[1]}"'

    lines = enumerate(text.split("\n"), 1)
    return "\n".join(token.sub(partial(quote, number=n), line) if "*" in line else line for n, line in lines)


class _Parsed(NamedTuple):
    """A node, with its size once aliases are expanded."""

    node: Node
    values: int
    characters: int
    levels: int


class _Composer:
    def __init__(self, file: str, text: str, fields: Fields) -> None:
        self._file = file
        self._text = text
        self._fields = fields
        self._anchors: dict[str, _Parsed] = {}
        self._events: Iterator[Any] = yaml.parse(text, Loader=_LOADER)

    def document(self) -> Node:
        roots: list[Node] = []
        try:
            for event in self._events:
                if isinstance(event, yaml.NodeEvent):
                    node = self._node(event, 1).node
                    roots += [] if isinstance(node, Scalar) and not node.text else [node]
                if len(roots) > 1:
                    raise fatal("syntax", roots[1].at, "a second YAML document starts here", "give it its own file")
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        if not roots:
            raise fatal("empty", Position(self._file, 1), "is empty", "write version, name, targets and kernels")
        return roots[0]

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> ManifestError:
        lines = self._text.split("\n")
        line = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
        if "nesting depth" in str(error.problem):  # libyaml reads ahead, and has a looser limit of its own.
            return too_deep(Position(self._file, line + 1))
        cause = f"is not valid YAML: {error.problem}"
        if error.context and error.context_mark:
            cause += f" ({error.context}, from line {error.context_mark.line + 1})"
        tabs = re.match(r" *\t", lines[line])
        remedy = "indent with spaces, not tabs" if tabs else "check indentation, brackets and quotes here"
        # Text pasted from a web page brings these, and YAML notices only on the next line.
        if pasted := [at for at in range(max(line - 1, 0), line + 1) if "\xa0" in lines[at]]:
            remedy = f"replace the no-break space on line {pasted[0] + 1} with a plain one"
        return fatal("syntax", Position(self._file, line + 1), cause, remedy)

    def _node(self, event: Any, level: int) -> _Parsed:
        """Read the node that starts at `event`."""
        at = Position(self._file, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            name = str(event.anchor)
            if name not in self._anchors:
                remedy = did_you_mean(name, self._anchors, f"define &{name} above, or quote the text")
                raise fatal("not-found", at, f"undefined or recursive alias `*{name}`", remedy, name=name)
            self._check_depth(level + self._anchors[name].levels - 1, at)
            return self._anchors[name]
        if event.tag and event.tag.removeprefix("tag:yaml.org,2002:") not in ("str", "seq", "map", "!"):
            self._fields.error("unsupported", at, f"unsupported YAML tag `{event.tag}`", "remove it", name=event.tag)
        if isinstance(event, yaml.ScalarEvent):
            literal = bool(event.style or event.tag)
            scalar = Scalar(event.value, event.value if literal else self._plain(event.value, at), at)
            parsed = _Parsed(scalar, 1, len(scalar.text), 0)
        else:
            parsed = self._collection(isinstance(event, yaml.SequenceStartEvent), level, at)
        if event.anchor:
            self._anchors[event.anchor] = parsed
        return parsed

    @staticmethod
    def _check_depth(level: int, at: Position) -> None:
        if level > MAX_DEPTH:
            raise too_deep(at)

    def _collection(self, is_list: bool, level: int, at: Position) -> _Parsed:
        self._check_depth(level, at)
        children, values, characters, levels = [], 0, 0, 0
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            child = self._node(event, level + 1)
            children.append(child.node)
            values, characters, levels = values + child.values, characters + child.characters, max(levels, child.levels)
            if values > MAX_NODES or characters > MAX_EXPANDED_TEXT:
                limit, unit = (MAX_NODES, "values") if values > MAX_NODES else (MAX_EXPANDED_TEXT, "characters")
                cause = f"expands to more than the limit of {limit:,} {unit}"
                raise fatal("over-limit", at, cause, "use fewer aliases, or split the manifest", limit=limit)
        node = Sequence(at, children) if is_list else self._mapping(children, at)
        return _Parsed(node, values + 1, characters, levels + 1)

    def _mapping(self, children: list[Node], at: Position) -> Mapping:
        written, sources = Mapping(at), list[Mapping]()
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key, Scalar):
                self._fields.error("syntax", key.at, "a key must be a plain name", "remove the brackets")
            elif key.text == "<<":
                for source in alternatives(value):
                    if isinstance(source, Mapping):
                        sources.append(source)
                    else:
                        self._fields.error("syntax", key.at, "`<<` merges only mappings", "give it a mapping's alias")
            elif key.text in written.items:
                cause = f"duplicate key `{key.text}`; the first is on line {written.keys[key.text].line}"
                self._fields.error("duplicate", key.at, cause, "keep one of the two", name=key.text)
            else:
                written.items[key.text], written.keys[key.text] = value, key.at
        merged = Mapping(at)
        for source in (*reversed(sources), written):
            merged.items.update(source.items)
            merged.keys.update(source.keys)
        check_limit(len(merged.items), MAX_KEYS, "keys in one mapping", at)
        return merged

    def _plain(self, text: str, at: Position) -> Any:
        if text == "None":
            return None
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if len(text) > MAX_DIGITS:
            return text
        if re.fullmatch(r"[-+]?0[0-9]+", text):
            cause = f"`{text}` is octal to some YAML readers and decimal to others"
            self._fields.error("ambiguous", at, cause, "drop the leading zero, or quote it", value=text)
            return int(text)
        if re.fullmatch(r"[-+]?(0|[1-9](_?[0-9])*|0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)", text):
            return int(text, 0)
        if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
            return float(text)
        return text
