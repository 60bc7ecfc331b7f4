"""A build that reuses entries gives what a build from nothing gives, whatever was edited or damaged."""

import json
import random
import shutil
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from build_farm import ManifestError, api
from build_farm.report import json_output, text
from build_farm.report.html import page_html
from build_farm.report.junit import junit_xml
from tests.support.project import READS_A_FILE

pytestmark = pytest.mark.triton

PUT = "@triton.jit\ndef {}(x, BLOCK: tl.constexpr):\n    tl.store(x, BLOCK + {})\n"
SIGNATURE = {"x": "*i32:16:small"}


class Library:
    """A project with two modules and several kinds of entry, and the ways to edit it."""

    def __init__(self, project, monkeypatch, seed=0):
        self.project, self.monkeypatch, self.random = project, monkeypatch, random.Random(seed)
        self.local_cache = project.folder.parent / "local"
        monkeypatch.chdir(project.folder)
        project.kernels(
            PUT.format("tabled", 1) + PUT.format("listed", 2) + PUT.format("op", 3).replace("x,", "x, y,", 1)
        )
        project.kernels("import consts\n" + PUT.format("globbed", "consts.BIAS") + READS_A_FILE, "more.py")
        self.edit_a_constant()
        self.edit_a_row()
        self.add_a_table()
        project.write("limit.txt", "4")
        project.write("op.json", '{"any": {"BLOCK": 1}}')
        self.top, self.margins = {"version": 1, "name": "demo", "targets": ["gfx942"], "python_path": ["."]}, {}
        self.entries = {
            "tabled": {"kernel": "ops:tabled", "tables": "tuned.csv"},
            "listed": {"kernel": "ops:listed", "matrix": {"BLOCK": [1, 2]}},
            "globbed": {"kernel": "more:globbed", "tables": "tables/*.csv"},
            "fill": {"kernel": "more:fill", "matrix": {"N": [1, 9]}, "known_failures": {"N": 9}},
        }

    def number(self):
        return self.random.randrange(10, 10**6)

    def write_manifest(self):
        op = {"name": "op", "kernel": "ops:op", "args": {"y": "i32[M]", "x": "i32[M]"}, "writes": "x"}
        op |= {"shapes": {"M": "1..8"}, "pass": ["x", "y"], "grid": 1, "tables": "op.json"}
        lines = [f"{key}: {json.dumps(value)}" for key, value in self.top.items()] + ["kernels:"]
        for name, entry in self.entries.items():
            lines += ["#"] * self.margins.get(name, 0) + [f"- name: {name}"]
            lines += [f"  {key}: {json.dumps(value)}" for key, value in (entry | {"signature": SIGNATURE}).items()]
        lines.append(f"ops: {json.dumps([op])}")
        self.project.write("demo.yaml", "\n".join(lines))

    def build(self, local_cache=None, **options):
        """Return the result, or the problems."""
        self.write_manifest()
        self.monkeypatch.setenv("XDG_CACHE_HOME", str(local_cache or self.local_cache))
        try:
            return api.build("demo.yaml", **options)
        except ManifestError as error:
            return error.problems

    def build_from_nothing(self):
        """It has the same store's path, which is in the results."""
        kept = self.project.store.rename(self.project.folder.parent / "kept")
        result = self.build(fresh := self.project.folder.parent / "fresh")
        for folder in (fresh, self.project.store):
            shutil.rmtree(folder, ignore_errors=True)
        kept.rename(self.project.store)
        return result

    def edit_a_row(self):
        self.project.write("tuned.csv", f"M,BLOCK\n1,1\n2,{self.number()}\n")

    def add_a_table(self):
        self.project.write(f"tables/{self.number()}.csv", f"M,BLOCK\n1,{self.number()}\n")

    def repeat_a_row(self):
        """It gives a warning."""
        self.project.write("tuned.csv", f"M,BLOCK\n1,1\n1,{self.number()}\n")

    def edit_a_constant(self):
        self.project.write("consts.py", f"import triton.language as tl\nBIAS = tl.constexpr({self.number()})\n")

    def edit_a_file_that_only_the_front_end_reads(self):
        self.project.write("limit.txt", str(self.random.choice([5, 6, 7])))

    def edit_a_matrix(self):
        self.entries["listed"]["matrix"] = {"BLOCK": [1, self.number()]}

    def move_lines(self):
        self.margins = {name: self.random.randrange(1, 4) for name in self.entries}

    def reorder(self):
        self.entries = dict(self.random.sample(sorted(self.entries.items()), len(self.entries)))

    def share_a_kernel(self):
        self.entries["twin"] = {"kernel": "ops:listed", "matrix": {"BLOCK": [1, self.number()]}}

    def remove_an_entry(self):
        del self.entries["twin"]

    def set_a_limit_that_fails(self):
        self.entries["tabled"]["limits"] = {"threads": 1}

    def lift_the_limit(self):
        del self.entries["tabled"]["limits"]

    def repeat_a_name(self):
        self.entries["op"] = {"kernel": "ops:tabled", "matrix": {"BLOCK": 1}}

    def remove_the_repeated_name(self):
        del self.entries["op"]

    def set_a_variable(self):
        self.top["env"] = {"AMDGCN_USE_BUFFER_OPS": 0}

    def damage(self, folder):
        """Flip a bit in one of a folder's files, or remove it."""
        file = self.random.choice(sorted(path for path in folder.rglob("*") if path.is_file()))
        data = bytearray(file.read_bytes())
        data[self.random.randrange(len(data))] ^= 1
        file.unlink()
        if self.random.random() < 0.7:
            file.write_bytes(data)


# Those of one tuple are made in this order, with a build after each.
EDITS = [
    (Library.edit_a_row,),
    (Library.add_a_table,),
    (Library.repeat_a_row, Library.move_lines),
    (Library.edit_a_constant,),
    (Library.edit_a_file_that_only_the_front_end_reads,),
    (Library.reorder,),
    (Library.share_a_kernel, Library.edit_a_matrix, Library.remove_an_entry),
    (Library.set_a_limit_that_fails, Library.lift_the_limit),
    (Library.repeat_a_name, Library.remove_the_repeated_name),
    (Library.set_a_variable,),
]
DAMAGED = ["packs", "cache", "releases", "layouts", "notes", "refs", "logs", "receipts"]


def as_if_cached(result):
    variants = [
        replace(item, status="cached" if item.status == "built" else item.status, seconds=0.0)
        for item in result.variants
    ]
    return replace(result, variants=tuple(variants), compiled=0, phases={})


def reports(result):
    if isinstance(result, tuple):
        return result
    result = as_if_cached(result)
    rendered = [json_output.build_document(result), list(text.build_lines(result))]
    return [msgspec.json.encode(result), *rendered, junit_xml(result, {}), page_html(result, {})]


def check(library, expected):
    assert reports(library.build()) == reports(expected)
    if isinstance(expected, tuple) or expected.failures:
        return
    # The first of these renews what the last build could not, so the second has nothing to do.
    again = library.build()
    assert reports(again) == reports(expected) and not again.compiled
    brief = library.build(all_variants=False)
    assert brief.unlisted and list(text.build_lines(brief)) == list(text.build_lines(as_if_cached(expected)))
    assert not api.verify("demo").damage and api.show("demo").digest == expected.releases["demo"]
    assert not api.plan("demo.yaml").forecast.causes
    for item in (item for item in again.variants if item.failure):
        log = Path(item.failure.log).read_text()
        assert log.startswith(f"{item.variant.at}  fill on gfx942") and "from the build cache" in log


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0])
def test_random_edits_and_damage_give_the_release_and_the_reports_of_a_build_from_nothing(project, monkeypatch, seed):
    library = Library(project, monkeypatch, seed)
    expected = library.build()
    assert not isinstance(expected, tuple) and expected.releases, expected
    check(library, expected)
    for step in library.random.sample([*EDITS, *DAMAGED], len(EDITS) + len(DAMAGED)):
        print(step)
        if isinstance(step, str):
            # Only what the release needs is left, so that the damage counts.
            api.gc(keep=0, older_than="0")
            check(library, expected)
            library.damage((library.local_cache / "build-farm" if step == "receipts" else project.store) / step)
            check(library, expected)
            continue
        for edit in step:
            edit(library)
            check(library, expected := library.build_from_nothing())


def test_only_a_changed_entry_is_built_again_and_a_shared_cache_still_gets_the_others(project, monkeypatch):
    library = Library(project, monkeypatch)
    del library.entries["fill"]
    first = library.build()
    library.edit_a_row()
    library.move_lines()
    edited = library.build(all_variants=False)
    assert [(item.variant.name, item.status) for item in edited.variants] == [("tabled", "cached"), ("tabled", "built")]
    assert edited.unlisted == len(first.variants) - 2
    assert library.build(all_variants=False, cache="shared").variants == ()
    elsewhere = library.build(cache="shared", store="elsewhere")
    assert (elsewhere.compiled, elsewhere.releases) == (0, edited.releases)
    assert [item.variant for item in elsewhere.variants] == [item.variant for item in library.build().variants]


@pytest.mark.slow
def test_reused_entries_follow_their_blobs_when_small_packs_are_merged(project, monkeypatch):
    library = Library(project, monkeypatch)
    names = [f"k{number}" for number in range(9)]
    project.kernels("".join(PUT.format(name, 1) for name in names), "many.py")
    library.entries = {}
    for name in names:
        library.entries[name] = {"kernel": f"many:{name}", "matrix": {"BLOCK": 1}}
        assert library.build(all_variants=False).unlisted == (len(library.entries) if name != "k0" else 0)
    api.gc(keep=0, older_than="0")
    assert len(list((project.store / "packs").iterdir())) <= 6 and not api.verify("demo").damage


def test_a_manifest_from_a_pipe_is_read_every_time(built):
    manifest = (built.folder / "demo.yaml").read_text().replace("[.]", f"[{built.folder}]")
    for sizes, count in (("64, 128", 4), ("64", 2)):
        process = built.start("build", "/dev/stdin", "--json", stdin=-1)
        assert len(json.loads(process.communicate(manifest.replace("64, 128", sizes))[0])["variants"]) == count
