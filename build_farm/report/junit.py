"""JUnit XML: a suite for each release and target, and a case for each variant."""

from collections.abc import Mapping
from textwrap import shorten
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from build_farm.model.errors import BuildFarmError, ManifestError, Position
from build_farm.model.results import BuildResult, VariantResult
from build_farm.report.text import as_text, config_line, failure_text, spill_count, spill_line

_MAX_TITLE = 300


def junit_xml(outcome: BuildResult | BuildFarmError, logs: Mapping[str, str]) -> str:
    """Render a build as JUnit XML. `logs` has the compiler's output for each failed variant, by id."""
    root = Element("testsuites", name="build-farm")
    if isinstance(outcome, BuildResult):
        suites: dict[str, list[VariantResult]] = {}
        for result in outcome.variants:
            suites.setdefault(f"{result.variant.release}.{result.variant.target.name}", []).append(result)
        for name, results in suites.items():
            suite = _child(root, "testsuite", name=name)
            for result in results:
                _variant(suite, result, logs.get(result.variant.id, ""))
    else:
        suite = _child(root, "testsuite", name="manifest" if isinstance(outcome, ManifestError) else "build")
        errors = [(p.at, p.cause, str(p)) for p in outcome.problems] if isinstance(outcome, ManifestError) else []
        for at, cause, text in errors or [(Position("", 0), str(outcome), str(outcome))]:
            title = shorten(cause, _MAX_TITLE)
            case = _case(suite, suite.attrib["name"], f"{at} {title}".strip(), at, 0)
            _child(case, "error", text, message=title, type="error")
    for group in (root, *root):
        cases = list(group.iter("testcase"))
        group.set("tests", str(len(cases)))
        for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            group.set(attribute, str(len(list(group.iter(tag)))))
        group.set("time", f"{sum(float(case.attrib['time']) for case in cases):.3f}")
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _variant(suite: Element, result: VariantResult, log: str) -> None:
    variant, failure = result.variant, result.failure
    name = f"{config_line(variant, rows=False)} [{variant.id}]"
    case = _case(suite, f"{suite.attrib['name']}.{variant.name}", name, variant.at, result.seconds)
    if failure and result.dropped_by:
        _child(case, "skipped", failure_text(result), message=f"dropped by `{result.dropped_by}`: {failure.cause}")
    elif failure:
        _child(case, "failure", failure_text(result), message=shorten(failure.message, _MAX_TITLE), type=failure.kind)
    if log:
        _child(case, "system-err", log)
    elif spill_count(result):
        _child(case, "system-out", spill_line(result))


def _case(suite: Element, classname: str, name: str, at: Position, seconds: float) -> Element:
    place = {"file": at.file, "line": str(at.line)} if at.file else {}
    return _child(suite, "testcase", "", classname=classname, name=name, time=f"{seconds:.3f}", **place)


def _child(parent: Element, tag: str, text: str = "", /, **attributes: str) -> Element:
    child = SubElement(parent, tag, {name: _legal(value) for name, value in attributes.items()})
    child.text = _legal(text) or None
    return child


def _legal(text: str) -> str:
    """Escape the characters that XML 1.0 forbids: control characters, surrogates, U+FFFE and U+FFFF."""
    return as_text(text).replace("\ufffe", "\\ufffe").replace("\uffff", "\\uffff")
