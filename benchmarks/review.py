"""How the HTML report and `diff` grow from 1,000 variants to 10,000. It needs Chromium, and no compiler."""

import statistics
import tempfile
import time
from pathlib import Path

from build_farm import api
from build_farm.report.changes import diff_markdown
from tests.support import synthetic
from tests.support.browser import chromium, find_chromium, large_result

SIZES = (1_000, 10_000)
# The time from an event until the page has been laid out again.
TIMED = "() => { const start = performance.now(); %s; document.body.offsetHeight; return performance.now() - start; }"
ACTIONS = {
    "filter": "words.value = words.value ? '' : 'block_m=16'; words.dispatchEvent(new Event('input', {bubbles: true}))",
    "sort": "document.getElementById('by-label').click()",
}


def milliseconds(work, clock=time.process_time):
    times = []
    for _ in range(3):
        started = clock()
        work()
        times.append(1000 * (clock() - started))
    return statistics.median(times)


def measure(count, folder, page):
    result, file = large_result(count), folder / "report.html"
    figures = {"write the report": milliseconds(lambda: api.report(result, html=file))}
    figures["open it"] = milliseconds(lambda: page.goto(file.as_uri()), time.perf_counter)
    for name, action in ACTIONS.items():
        figures[name] = statistics.median(page.evaluate(TIMED % action) for _ in range(6))
    for tag, edits in (("old", []), (None, [0, 1])):
        synthetic.release(folder, variants=count // 4, size=8, edits=edits, tag=tag)
    figures["diff, with all changed"] = milliseconds(
        lambda: list(diff_markdown(api.diff("demo:old", "demo", store=folder)))
    )
    print(f"{count:,} variants: the report has {file.stat().st_size / 1e6:.1f} MB")
    return figures


def main():
    if not find_chromium():
        raise SystemExit("This needs chromium on PATH.")
    with chromium() as browser, tempfile.TemporaryDirectory() as folder:
        small, large = (measure(count, Path(folder, str(count)), browser.new_page()) for count in SIZES)
    for name in small:
        print(f"{name:<24}{small[name]:>8,.0f} ms{large[name]:>8,.0f} ms{large[name] / small[name]:>6.1f}x")


if __name__ == "__main__":
    main()
