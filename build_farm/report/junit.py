"""JUnit XML: a suite for each release and target, and a case for each variant."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from build_farm.model.errors import BuildFarmError, ManifestError, Position, Problem
from build_farm.model.results import BuildResult, VariantResult
from build_farm.report.text import as_text, config_line, failure_lines, spill_line


def junit_xml(outcome: BuildResult | BuildFarmError, logs: Mapping[str, str]) -> str:
    """`logs` has the compiler's output for failed variants, by id."""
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
        for problem in getattr(outcome, "problems", None) or [Problem(Position("", 0), str(outcome), "")]:
            cause = problem.cause.partition("\n")[0]
            case = _case(suite, suite.attrib["name"], f"{problem.at} {cause}".strip(), problem.at, 0)
            _child(case, "error", str(problem) if problem.remedy else problem.cause, message=cause, type="error")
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
    name = f"{config_line(variant.origin, variant.specialization, rows=False)} [{variant.id}]"
    case = _case(suite, f"{suite.attrib['name']}.{variant.name}", name, variant.at, result.seconds)
    if failure:
        said = "\n".join(failure_lines(result))
        if result.dropped_by:
            _child(case, "skipped", said, message=f"dropped by `{result.dropped_by}`: {failure.cause}")
        else:
            _child(case, "failure", said, message=failure.message.partition("\n")[0], type=failure.kind)
    if log:
        _child(case, "system-err", log)
    elif result.built and result.built.resources.spills:
        _child(case, "system-out", spill_line(result))


def _case(suite: Element, classname: str, name: str, at: Position, seconds: float) -> Element:
    place = {"file": at.file, "line": str(at.line)} if at.file else {}
    return _child(suite, "testcase", "", classname=classname, name=name, time=f"{seconds:.3f}", **place)


def _child(parent: Element, tag: str, text: str = "", /, **attributes: str) -> Element:
    child = SubElement(parent, tag, {name: _legal(value) for name, value in attributes.items()})
    child.text = _legal(text) or None
    return child


def _legal(text: str) -> str:
    """XML 1.0 has no way at all to write control characters, surrogates, or these two."""
    return as_text(text).replace("\ufffe", "\\ufffe").replace("\uffff", "\\uffff")
