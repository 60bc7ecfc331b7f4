import json
import re
from urllib.parse import unquote
from xml.etree import ElementTree

from markdown_it import MarkdownIt
from msgspec.structs import replace

from build_farm import api
from build_farm.analysis.diff import compare
from build_farm.model.errors import ManifestError, Position, Problem
from build_farm.model.shapes import Values
from build_farm.report import github
from build_farm.report.changes import diff_markdown
from tests.support import synthetic

# The part of the hostile text that every format can carry as it is.
PLAIN = '</script><img src=x onerror="document.title=1"><!-- ]]> &amp; ``` | [a](b) @all %0A'


def commands(stderr):
    """Each workflow command, read as GitHub's runner reads it."""
    annotations = []
    for line in re.split("[\r\n]", stderr):
        if line.lstrip().startswith("::"):
            level, properties, message = re.fullmatch(r"::(\w+) (.*?)::(.*)", line).groups()
            pairs = (pair.split("=", 1) for pair in properties.split(","))
            annotations.append({"level": level, "message": unquote(message)} | {k: unquote(v) for k, v in pairs})
    return annotations


def parsed(markdown):
    """What is outside code, what is inside, and the kinds of token."""
    blocks = MarkdownIt("commonmark").enable("table").parse(markdown)
    tokens = [token for block in blocks for token in block.children or [block] if token.content != "<br>"]
    prose = " ".join(token.content for token in tokens if token.type == "text")
    code = [token.content for token in tokens if token.type in ("code_inline", "fence")]
    return prose, code, {token.type for token in tokens}


def test_annotations_point_at_the_tables_lines_and_user_text_starts_no_command(failed):
    annotations = commands(failed.done.stderr)
    assert [(item["level"], item["line"]) for item in annotations] == [
        ("error", "3"),
        ("warning", "4"),
        ("warning", "5"),
    ]
    assert {item["file"] for item in annotations} == {f"kernels/{failed.table}"}
    assert PLAIN in annotations[0]["message"] and "dropped by `known_failures`" in annotations[1]["title"]
    assert "M_LEQ_7 can never be chosen" in annotations[2]["message"]
    assert json.loads(failed.done.stdout)["releases"] == {}


def test_each_level_gets_the_ten_annotations_that_github_shows_and_a_notice_counts_the_rest(edited):
    problems = [Problem(Position("m.yaml", line), "cause", "remedy") for line in range(1, 14)]
    plan = replace(api.plan(edited.folder / "demo.yaml", store=edited.store), warnings=tuple(problems))
    for level, outcome in (("error", ManifestError(problems)), ("warning", plan)):
        *shown, notice = commands("\n".join(github.annotations(outcome, ".")))
        assert [(item["level"], int(item["line"])) for item in shown] == [(level, line) for line in range(1, 11)]
        assert notice["level"] == "notice" and notice["message"].startswith(f"13 lines have {level}s")


def test_junit_has_a_case_for_each_variant_and_escapes_user_text(failed):
    root = ElementTree.parse(failed.folder / "out/junit.xml").getroot()
    assert [root.get(name) for name in ("tests", "failures", "skipped", "errors")] == ["4", "1", "1", "0"]
    tags = {"testsuites", "testsuite", "testcase", "failure", "skipped", "system-err"}
    assert {element.tag for element in root.iter()} == tags
    case = root.find(".//testcase[failure]")
    assert (case.get("file"), case.get("line"), case.get("classname")) == (failed.table, "3", "demo.gfx942.tuned")
    assert case.find("failure").get("type") == "source" and PLAIN in case.find("failure").text
    assert "Traceback" in case.find("system-err").text and float(root.get("time")) > 0


def test_the_step_summary_is_appended_and_user_text_stays_in_code(failed):
    prose, code, kinds = parsed((failed.folder / "summary.md").read_text())
    assert prose.startswith("An earlier step's.") and "2 built, 0 cached, 1 failed, 1 dropped" in prose
    assert any(PLAIN in text for text in code) and f"{failed.table}:5" in code
    assert "@all" not in prose and not kinds & {"html_inline", "html_block", "link_open", "image"}


def test_user_text_stays_in_code_in_a_diffs_markdown(tmp_path, failed):
    synthetic.release(tmp_path, targets=["gfx942"], kernels=1, variants=1)
    old = api.show("demo", store=tmp_path)
    (shard,), words = old.shards, failed.hostile
    (variant,) = shard.variants
    origin = replace(
        variant.origins[0], entry=words, config={"NOTE": words}, rows=(words,), covers=({"T": Values(others=(words,))},)
    )
    shard = replace(shard, kernel=replace(shard.kernel, name=words), variants=(replace(variant, origins=(origin,)),))
    new = replace(old, root=replace(old.root, name=words), shards=(shard,))
    for sides in ((old, new), (new, old)):
        prose, code, kinds = parsed("\n".join(diff_markdown(compare(*sides))))
        assert sum(PLAIN in text for text in code) >= 5
        assert "@all" not in prose and not kinds & {"html_inline", "html_block", "link_open", "image"}


def test_a_key_that_a_table_lacks_is_reported_in_every_format(project, edited):
    for name in ("ops.py", "demo.yaml", "NORM-N=64.json"):
        project.write(name, (edited.folder / name).read_text())
    project.edit("NORM-N=64.json", ', "BLOCK": 4096', "")
    flags = ("--github", "--junit", "junit.xml", "--html", "report.html")
    done = project.run("build", "demo.yaml", *flags, env={"GITHUB_STEP_SUMMARY": "summary.md"}, expect=2)
    (note,) = commands(done.stderr)
    assert (note["level"], note["file"], note["line"]) == ("error", "NORM-N=64.json", "4")
    for text in (
        note["message"],
        *((project.folder / n).read_text() for n in ("junit.xml", "report.html", "summary.md")),
    ):
        assert "M_LEQ_512: missing constexpr `BLOCK`" in text
    assert ElementTree.parse(project.folder / "junit.xml").getroot().get("errors") == "1"


def test_plan_summarizes_what_would_compile(edited, tmp_path):
    api.report(api.plan(edited.folder / "demo.yaml", store=tmp_path), summary=tmp_path / "summary.md")
    prose, code, _ = parsed((tmp_path / "summary.md").read_text())
    assert "5 variants to compile, 0 cached" in prose and "entry: the store has no release to compare it with" in code


def test_a_report_that_cannot_be_written_hides_no_result(edited):
    flags = ("--json", "--junit", "ops.py/junit.xml", "--no-github")
    done = edited.run("build", "demo.yaml", *flags, env={"GITHUB_ACTIONS": "true"}, expect=2)
    assert "cannot write ops.py/junit.xml: Not a directory" in done.stderr and not commands(done.stderr)
    assert json.loads(done.stdout)["releases"] == edited.report["releases"]
