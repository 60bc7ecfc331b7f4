"""Makes small programs that launch one kernel, each with one edit."""

import random
import re
from dataclasses import dataclass, field

from tests.differential.templates import CARRIERS, FILES, LAYERS, SETTINGS, VALUES, VARIABLES

_HEADER = """import collections, dataclasses, enum, functools, json, math, os, pathlib, sys, types, typing
import triton
import triton.language as tl
"""
_SITE = re.compile(r"<<(.*?)\|(.*?)>>")
_KERNEL = """
@triton.jit
def {name}(x, C: tl.constexpr):
    tl.device_assert(tl.program_id(0) < 9, "too many programs")
    tl.store(x, tl.load(x) * ({value}) + tl.load(x + 1))
"""
_DOT = """    at = x + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at)))
"""
# How often each kind of edit is made. The kind "variable" changes the manifest's `env`, and so must be asked for.
KINDS = {"source": 12, "mutation": 3, "setting": 2, "comment": 2, "file": 1}


@dataclass
class Case:
    """`name` is that of its module, its kernel and its entry. The module's `launch(x)` launches the kernel."""

    name: str
    kind: str
    pieces: list[str]
    entry: dict = field(default_factory=dict)
    # Files by their name, and environment variables by `$` and their name.
    before: dict[str, str] = field(default_factory=dict)
    after: dict[str, str] = field(default_factory=dict)
    # A statement that makes the same edit in a running program, if there is one.
    live_edit: str = ""

    def __str__(self):
        return f"{self.name} ({'call' if 'call' in self.entry else 'kernel'}, {self.kind}: {' < '.join(self.pieces)})"


def generate(seed, number, kind=None):
    """The same arguments give the same case."""
    rng = random.Random(f"{seed} {number}")
    kind = kind or rng.choices(list(KINDS), list(KINDS.values()))[0]
    while True:
        values = {"file": FILES, "variable": VARIABLES}.get(kind) or rng.choice([VALUES] * 8 + [FILES, VARIABLES])
        tables = [values, *[LAYERS] * rng.choice([0, 1, 1, 2, 2]), CARRIERS]
        if case := compose(f"k{number}", kind, [rng.choice(list(table)) for table in tables], rng):
            return case


def compose(name, kind, labels, rng):
    """Nest the pieces, innermost first. Returns None if they allow no edit of this kind."""
    pieces = [(FILES | VARIABLES | VALUES | LAYERS | CARRIERS)[label] for label in labels]
    texts, mutations, module, value, argument = {}, [], "", "", ""
    for depth, piece in enumerate(pieces):

        def fill(text, suffix=f"{name[1:]}_{depth}", inner=value):
            return text.replace("$", suffix).replace("INNER", inner)

        texts |= {fill(file): fill(text) for file, text in piece.files.items()}
        texts |= {"$" + fill(variable): text for variable, text in piece.variables.items()}
        if piece.moves:
            texts[fill("m$.py")] = _HEADER + module + texts[fill("m$.py")] + "\n"
            mutations = [(owner or fill("m$"), statement) for owner, statement in mutations]
            module = ""
        module += fill(piece.definitions) + "\n"
        mutations += [("", fill(statement)) for statement in piece.mutations]
        value, argument = fill(piece.expression), fill(piece.argument)

    is_call = pieces[-1].needs_call or rng.random() < 0.4
    kernel, launch = _KERNEL.format(name=name, value=value), f"{name}[(1,)](x, ARGUMENT)"
    if kind == "setting":
        at_import, launch, where = _setting(rng, launch, is_call)
        module, labels = at_import + module, [*labels, where]
        kernel += _DOT if "32" in at_import + launch else ""
    main = f"{name}.py"
    texts[main] = f"{_HEADER}{module}{kernel}ARGUMENT = {argument}\ndef launch(x):\n    {launch}\n"

    case = Case(name, kind, labels, _entry(name, is_call, argument != "None"))
    case.before = {file: _SITE.sub(r"\1", text) for file, text in texts.items()}
    case.after = dict(case.before)
    if kind == "comment":
        case.after |= {file: _commented(text, rng) for file, text in case.before.items() if file.endswith(".py")}
    elif kind == "mutation":
        if not mutations:
            return None
        owner, statement = rng.choice(mutations)
        statement = f"exec({statement!r}, vars(__import__({owner!r})))" if owner else statement
        case.after[main] += statement + "\n"
        case.live_edit = "" if any(piece.latches for piece in pieces) else statement
    else:
        sites = [(file, site) for file, text in texts.items() for site in _SITE.finditer(text)]
        if not (sites := [(file, site) for file, site in sites if _kind_of(file, site) == kind]):
            return None
        file, site = rng.choice(sites)
        case.after[file] = _SITE.sub(r"\1", texts[file][: site.start()] + site[2] + texts[file][site.end() :])
    return case


def _setting(rng, launch, is_call):
    """Return the code to run at import, the launch, and a description."""
    knob, variable, value = rng.choice(SETTINGS)
    literal = repr(value) if "32" in value else f"bool({value})"
    assignment = f"triton.knobs.{knob} = {literal}  # setting"
    if is_call and rng.random() < 0.6:
        scope = f"with triton.knobs.{knob.partition('.')[0]}.scope():"
        return "", "\n        ".join([scope, assignment, launch]), f"{knob} in a scope"
    if variable and rng.random() < 0.5:
        return f"os.environ[{variable!r}] = {value!r}  # setting\n", launch, f"{variable} at import"
    return assignment + "\n", launch, f"{knob} at import"


def _kind_of(file, site):
    if not file.endswith(".py"):
        return "variable" if file.startswith("$") else "file"
    return "setting" if site.string[site.end() :].partition("\n")[0].endswith("# setting") else "source"


def _commented(text, rng):
    return "".join(line + rng.choice(["\n", "\n", "  # a remark\n", "\n\n"]) for line in text.splitlines())


def _entry(name, is_call, has_argument):
    if is_call:
        return {"name": name, "call": f"{name}:launch", "args": {"x": "fp32[N]"}, "shapes": {"N": 256}}
    config = {"C": {"ref": f"{name}:ARGUMENT"} if has_argument else None}
    return {"name": name, "kernel": f"{name}:{name}", "signature": {"x": "*fp32:16:small"}, "configs": [config]}
