"""Every link, anchor and path that the docs cite resolves, and so does every page that the source cites."""

import re

import pytest

from tests.support.project import REPOSITORY

README = REPOSITORY / "README.md"
MANUAL = sorted((REPOSITORY / "docs").rglob("*.md"))
each_page = pytest.mark.parametrize(
    "page", [README, REPOSITORY / "artifacts/README.md", *MANUAL], ids=lambda page: str(page.relative_to(REPOSITORY))
)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def links(page):
    """Yield the file and the anchor of each relative link."""
    text = re.sub(r"`[^`]*`", "", prose(page))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        yield (page.parent / file).resolve() if file else page, anchor


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_and_anchors_resolve(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@each_page
def test_cited_paths_exist(page):
    cited = re.findall(r"(?<![\w./-])(?:build_farm|tests|manifests|benchmarks|deploy|\.ci)/[\w./-]*", page.read_text())
    assert [path for path in cited if not (REPOSITORY / path.rstrip(".")).exists()] == []


def test_the_readme_lists_every_page():
    assert MANUAL
    assert set(MANUAL) - {file for file, _ in links(README)} == set()


def test_pages_that_the_source_cites_exist():
    files = [REPOSITORY / "Dockerfile", *(REPOSITORY / "deploy").iterdir()]
    files += [file for folder in ("build_farm", "tests", "benchmarks") for file in (REPOSITORY / folder).rglob("*.py")]
    cited = {(file, page) for file in files for page in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text())}
    assert cited
    assert {(file, page) for file, page in cited if not (REPOSITORY / page).exists()} == set()
