"""The HTML report, in a real browser."""

import pytest

from build_farm import api
from tests.support.browser import chromium, find_chromium, large_result

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        pytest.skip("needs chromium on PATH")
    with chromium() as started:
        yield started


@pytest.fixture
def opened(browser):
    """Opens a report, which must raise no error, break no policy, and ask for nothing but itself."""
    page, errors = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or errors.append(request.url))

    def open_(path):
        page.goto(path.as_uri())
        return page

    yield open_
    page.close()
    assert errors == []


def column(page, number):
    return page.locator(f"#variants tbody td:nth-child({number})").all_inner_texts()


def test_it_draws_the_grid_the_limits_the_ranges_and_the_time(opened, edited):
    page = opened(edited.folder / "report.html")
    assert page.inner_text("#verdict") == "released" and page.is_hidden("#failures")
    assert page.locator("#grid tbody tr").first.locator(".toned").all_inner_texts() == [
        "1 built",
        "1 cached",
        "1 spilling",
    ]
    ranges = [lane.split("\n") for lane in page.locator("#ranges .lane:has(.bar)").all_inner_texts()]
    assert [(lane[0].split()[-1], lane[-1]) for lane in ranges] == [("BLOCK=128", "1..64"), ("BLOCK=4096", "65..512")]
    most = max(variant["resources"]["registers"] for variant in edited.report["variants"])
    assert f"up to {most} of 512" in page.inner_text("#registers") and "of 65,536" in page.inner_text("#lds")
    dot, room = (page.locator(f"#registers {mark}").bounding_box() for mark in (".dot.spills", ".room"))
    assert (dot["x"] + dot["width"] / 2 - room["x"]) / room["width"] == pytest.approx(most / 512, abs=0.01)
    assert all(words in page.inner_text("#time") for words in ("planning", "publishing", "tuned on gfx942 (1)"))


def test_a_stored_release_has_a_report_too(opened, edited, tmp_path):
    edited.run("show", "demo:v1", "--html", tmp_path / "report.html")
    page = opened(tmp_path / "report.html")
    assert column(page, 3) == ["stored"] * 7 and page.is_hidden("#time")
    assert page.locator("#ranges .lane:has(.bar)").last.inner_text().endswith("513..")


def test_a_failure_shows_its_log_and_cells_and_logs_stay_text(opened, failed):
    page = opened(failed.folder / "out/report.html")
    page.get_by_text("Log", exact=True).first.click()
    text, log = page.locator("#failures details.failed pre").all_inner_texts()
    words = failed.hostile.partition(" \x1b")[0]
    assert words in text and words in log and "Traceback" in log
    assert failed.table in page.inner_text("#variants") and failed.table in page.inner_text("#problems")
    assert (page.locator("img, b:not(.toned)").count(), page.title()) == (0, "demo · build-farm")
    assert page.inner_text("#verdict") == "failed"


def test_ten_thousand_variants_filter_and_sort_with_few_elements_drawn(opened, failed, tmp_path):
    result = large_result(10_000, kernel_name=failed.hostile)
    api.report(result, html=tmp_path / "report.html")
    page = opened(tmp_path / "report.html")
    assert page.locator("body *").count() < 5_000 and page.locator("img").count() == 0
    assert "</script><img" in page.inner_text("#grid")
    page.click("#by-lds")
    largest = sorted((item.built.resources.lds_bytes for item in result.variants if item.built), reverse=True)
    assert column(page, 5) == [f"{number:,}" for number in largest[:100]]
    page.click("#variants .more")
    assert column(page, 5)[100:] == [f"{number:,}" for number in largest[100:200]]
    page.select_option("#status", "failed")
    assert page.inner_text("#matching") == "99 of 10,000 variants" and page.is_hidden("#lds")
    page.click("#clear")
    page.locator("#grid td button").first.click()
    assert page.inner_text("#matching") == "100 of 10,000 variants" and set(column(page, 2)) == {"gfx942"}
    assert page.locator("#ranges h3 small").all_inner_texts() == ["by M, at N=256", "by M, at N=512"]
    page.fill("#words", "block_m=32 GRID=4")
    assert page.inner_text("#matching") == "10 of 10,000 variants"
