"""One YAML file as a tree of nodes that know their lines.

We build the tree from the parser's events, because PyYAML's loaders keep the last of two equal keys,
expand aliases without bound, and read `1e-5` as text.
"""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from build_farm.model.errors import ManifestError, Position, Problem, did_you_mean

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_NODES = 1_000_000

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_POINTER = re.compile(r"\*k?(?:bf|fp|f|i|u|int|uint|float|bfloat)\d\w*(?::\w+)*")
_WORDS: dict[str, Any] = {"": None, "~": None, "null": None, ".inf": float("inf"), ".nan": float("nan")}
_WORDS |= {"+.inf": float("inf"), "-.inf": float("-inf")}
_WORDS |= dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


@dataclass(frozen=True, slots=True)
class Scalar:
    text: str
    value: Any
    at: Position
    weight: int = 1
    depth: int = 0


@dataclass(slots=True)
class Sequence:
    at: Position
    items: "list[Node]" = field(default_factory=list)
    weight: int = 1
    depth: int = 1


@dataclass(slots=True)
class Mapping:
    at: Position
    items: "dict[str, Node]" = field(default_factory=dict)
    keys: dict[str, Position] = field(default_factory=dict)
    weight: int = 1
    depth: int = 1


# `weight` counts a node's descendants and `depth` its levels, both with aliases expanded.
Node: TypeAlias = Scalar | Sequence | Mapping


def read_document(path: Path, problems: list[Problem]) -> Node | None:
    """The file's tree, or None where it is past reading. All that is wrong goes to `problems`."""
    try:
        text = _quote_pointers(read_text(path, MAX_BYTES), str(path), problems)
        return _Composer(str(path), text, problems).document()
    except ManifestError as error:
        problems.extend(error.problems)
        return None


def _refuse(at: Position, cause: str, remedy: str) -> ManifestError:
    return ManifestError([Problem(at, cause, remedy)])


def read_text(path: Path, most: int) -> str:
    """A text file however it was saved, with plain line ends. Raises ManifestError."""
    whole = Position(str(path), 0)
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise _refuse(whole, f"cannot be read: {error.strerror}", "check the path") from None
    if len(data) > most:
        raise _refuse(whole, f"is larger than the limit of {most:,} bytes", "split it")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        at = Position(str(path), data.count(b"\n", 0, error.start) + 1)
        raise _refuse(at, "is not UTF-8 text", "save the file as UTF-8") from None
    text = re.sub(r"\r\n?", "\n", text)
    if bad := yaml.reader.Reader.NON_PRINTABLE.search(text):
        at = Position(str(path), text.count("\n", 0, bad.start()) + 1)
        raise _refuse(at, f"has the control character {bad[0]!r}", "remove it, and save the file as UTF-8")
    return text


def _quote_pointers(text: str, file: str, problems: list[Problem]) -> str:
    """Report each bare `*bf16`, which YAML takes for an alias, and quote it so that reading can go on."""
    anchors = set(re.findall(r"&([\w-]+)", text))
    # Quoted text and comments are matched only to be passed over.
    token = re.compile(rf"""(?<![^\s,:\[{{])(?:"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*|({_POINTER.pattern}))""")
    lines = text.split("\n")
    for number, line in enumerate(lines):
        if "*" not in line:
            continue
        for found in reversed(list(token.finditer(line))):
            if found[1] and found[1][1:] not in anchors:
                cause = f"`{found[1]}` is not quoted, so YAML reads it as an alias"
                problems.append(Problem(Position(file, number + 1), cause, f'did you mean "{found[1]}"?'))
                lines[number] = f'{lines[number][: found.start()]}"{found[1]}"{lines[number][found.end() :]}'
    return "\n".join(lines)


class _Composer:
    def __init__(self, file: str, text: str, problems: list[Problem]) -> None:
        self._file = file
        self._text = text
        self._problems = problems
        self._anchors: dict[str, Node] = {}
        self._events: Iterator[Any] = yaml.parse(text, Loader=_LOADER)

    def document(self) -> Node:
        roots: list[Node] = []
        try:
            for event in self._events:
                if isinstance(event, yaml.NodeEvent):
                    node = self._node(event, 1)
                    roots += [] if isinstance(node, Scalar) and not node.text else [node]
                if len(roots) > 1:
                    raise _refuse(roots[1].at, "a second YAML document starts here", "give it its own file")
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        if not roots:
            raise _refuse(Position(self._file, 1), "is empty", "write version, name, targets and kernels")
        return roots[0]

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> ManifestError:
        lines = self._text.split("\n")
        line = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
        if "nesting depth" in str(error.problem):  # libyaml reads ahead, and has a looser limit of its own.
            self._check_depth(MAX_DEPTH + 1, Position(self._file, line + 1))
        cause = f"is not valid YAML: {error.problem}"
        if error.context and error.context_mark:
            cause += f" ({error.context}, from line {error.context_mark.line + 1})"
        tabs = re.match(r" *\t", lines[line])
        remedy = "indent with spaces, not tabs" if tabs else "check indentation, brackets and quotes here"
        # Text pasted from a web page brings these, and YAML notices only on the next line.
        if pasted := [at for at in range(max(line - 1, 0), line + 1) if "\xa0" in lines[at]]:
            remedy = f"replace the no-break space on line {pasted[0] + 1} with a plain one"
        return _refuse(Position(self._file, line + 1), cause, remedy)

    def _node(self, event: Any, level: int) -> Node:
        at = Position(self._file, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            name = str(event.anchor)
            if name not in self._anchors:
                remedy = did_you_mean(name, self._anchors, f"define &{name} above, or quote the text")
                raise _refuse(at, f"the alias `*{name}` has no finished anchor before it", remedy)
            self._check_depth(level + self._anchors[name].depth - 1, at)
            return self._anchors[name]
        if event.tag and event.tag.removeprefix("tag:yaml.org,2002:") not in ("str", "seq", "map", "!"):
            self._problems.append(Problem(at, f"the YAML tag `{event.tag}` is not supported", "remove it"))
        node: Node
        if isinstance(event, yaml.ScalarEvent):
            literal = bool(event.style or event.tag)
            node = Scalar(event.value, event.value if literal else self._plain(event.value, at), at)
        else:
            self._check_depth(level, at)
            children = self._children(level, at)
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = Sequence(at, children) if is_list else self._mapping(children, at)
            node.weight += sum(child.weight for child in children)
            node.depth += max((child.depth for child in children), default=0)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    @staticmethod
    def _check_depth(level: int, at: Position) -> None:
        if level > MAX_DEPTH:
            raise _refuse(at, f"nests deeper than the limit of {MAX_DEPTH} levels", "flatten it")

    def _children(self, level: int, at: Position) -> list[Node]:
        children, weight = [], 0
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(self._node(event, level + 1))
            weight += children[-1].weight
            if weight > MAX_NODES:
                cause = f"expands to more than the limit of {MAX_NODES:,} values"
                raise _refuse(at, cause, "use fewer aliases, or split the manifest")
        return children

    def _mapping(self, children: list[Node], at: Position) -> Mapping:
        own, merged = Mapping(at), Mapping(at)
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key, Scalar):
                self._problems.append(Problem(key.at, "a key must be a plain name", "remove the brackets"))
            elif key.text == "<<":
                self._merge(value, merged, key.at)
            elif key.text in own.items:
                cause = f"duplicate key `{key.text}`; the first is on line {own.keys[key.text].line}"
                self._problems.append(Problem(key.at, cause, "keep one of the two"))
            else:
                own.items[key.text], own.keys[key.text] = value, key.at
        return Mapping(at, merged.items | own.items, merged.keys | own.keys)

    def _merge(self, value: Node, into: Mapping, at: Position) -> None:
        for source in value.items if isinstance(value, Sequence) else [value]:
            if isinstance(source, Mapping):
                into.items, into.keys = source.items | into.items, source.keys | into.keys
            else:
                self._problems.append(Problem(at, "`<<` merges only mappings", "give it a mapping's alias"))

    def _plain(self, text: str, at: Position) -> Any:
        if text == "None":
            return None
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if len(text) > 100:
            return text
        if re.fullmatch(r"[-+]?0[0-9]+", text):
            cause = f"`{text}` is octal to some YAML readers and decimal to others"
            self._problems.append(Problem(at, cause, "drop the leading zero, or quote it"))
            return int(text)
        if re.fullmatch(r"[-+]?(0|[1-9](_?[0-9])*|0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)", text):
            return int(text, 0)
        if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
            return float(text)
        return text
