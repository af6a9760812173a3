"""The report in headless Chromium."""

import math
import re
from dataclasses import replace

import pytest

from parity.report.page import save_page
from parity.report.run import Run
from parity.report.sections import Chart, Section, Series, Table
from tests import browsing
from tests.reported import HOSTILE, deep, faulty, hostile, sound

pytestmark = pytest.mark.skipif(not browsing.CHROMIUM, reason="no chromium is on PATH")

MIXER, GELU = "tower.0.inner.mixer", "tower.1.inner.widen.1"


@pytest.fixture(scope="module")
def browser():
    with browsing.chromium() as launched:
        yield launched


@pytest.fixture
def show(browser, tmp_path):
    """Opens a run's page. The test fails if that raises, shows a dialog or loads anything."""
    path, mishaps = tmp_path / "index.html", []
    context = browser.new_context(offline=True, viewport={"width": 1440, "height": 900})
    page = context.new_page()
    page.set_default_timeout(20_000)
    page.on("pageerror", lambda error: mishaps.append(error.stack))
    page.on("console", lambda message: mishaps.append(message.text))
    page.on("dialog", lambda dialog: (mishaps.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda sent: sent.url == path.as_uri() or mishaps.append(sent.url))

    def open_page(run):
        save_page(path, run)
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert not mishaps


def chosen(page):
    return page.text_content("#layer h3")


def names(page):
    return page.locator("#rows .name").all_text_contents()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    return chosen(page)


def test_the_first_screen_tells_the_faults_and_leads_to_their_layers(show):
    page = show(Run([sound(), faulty()]))
    for card, culprit in zip(page.locator(".card").all(), faulty().culprits, strict=True):
        assert all(text in card.inner_text() for text in (culprit.path, culprit.cause, culprit.fix))
        box = card.locator(".command").bounding_box()
        assert box["y"] + box["height"] < 900
    page.select_option("#model", index=1)
    assert page.locator("#rows .culprit").count() == 0
    page.locator(".inspect").last.click()
    page.wait_for_selector(f"#layer h3:text-is('{GELU}')")
    found = faulty().culprits[1].measurement
    worst, first = page.locator("#layer tbody").all()
    assert worst.locator("td").first.text_content() == str(list(found.max_abs_at))
    assert first.locator("tr").count() == 10
    shown = float(first.locator("small").first.text_content())
    assert shown == pytest.approx(found.reference_sample[0][0], 1e-5)
    colours = """canvas => {
      const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
      return new Set(new Uint32Array(data.buffer)).size;
    }"""
    assert page.eval_on_selector("#layer canvas", colours) > 10
    assert page.locator("#layer svg[role=img] path").count() == 2


def test_the_chart_by_depth_is_on_a_log_scale_and_picks_layers(show):
    page = show(Run([faulty()]))
    ticks = page.locator("#depth > svg text[text-anchor=end]").all()
    heights = {tick.text_content(): float(tick.get_attribute("y")) for tick in ticks}
    decade = heights["1e-05"] - heights["1e-04"]
    assert heights["1e-04"] - heights["1e-02"] == pytest.approx(2 * decade) and decade > 0
    limits = page.locator("#depth > svg path[stroke-dasharray]").all()
    drawn = sorted(
        float(re.search(r",([\d.]+)", line.get_attribute("d"))[1]) + 4 for line in limits
    )
    assert drawn == pytest.approx([heights["1e-04"], heights["1e-05"]], abs=0.1)
    mark = page.locator("#depth line.mark").last
    page.locator("#depth > svg").click(position={"x": float(mark.get_attribute("x1")), "y": 99})
    assert chosen(page) == GELU
    assert press(page, "Home", "ArrowRight", "Enter") == faulty().layers[1].path


def test_the_tree_by_keyboard(show):
    page = show(Run([faulty()]))
    assert chosen(page) == MIXER
    page.keyboard.press("/")
    assert press(page, "Enter", "ArrowDown") == f"{MIXER}.fan"
    assert press(page, "ArrowLeft", "ArrowLeft") == MIXER
    assert names(page)[names(page).index("mixer") + 1] == "first"
    assert press(page, "ArrowRight", "ArrowRight", "ArrowDown") == f"{MIXER}.weigh"
    assert "Not compared" in page.text_content("#layer")
    assert press(page, "n") == GELU
    active = page.get_attribute("#tree", "aria-activedescendant")
    assert page.get_attribute(f"#{active}", "aria-selected") == "true"
    assert press(page, "Tab", "Tab", "Enter") == GELU
    assert page.text_content("#layer :focus[aria-pressed=true]") == "Accumulated error"
    page.focus("#tree")
    assert press(page, "Home", "Enter") == "(top level)" and names(page) == ["(top level)"]
    assert "2 inside" in page.text_content("#rows")


def test_searching_filtering_and_folding(show):
    page = show(Run([faulty()]))
    page.fill("#search", "LAYER.1 intermediate_act")  # the reference's path
    assert names(page) == ["(top level)", "tower", "1", "inner", "widen", "1"]
    assert (chosen(page), page.text_content("#matches")) == (GELU, "1 layer found")
    page.fill("#search", "nowhere")
    assert names(page) == []
    page.fill("#search", "")
    page.click("[data-filter=unpaired]")
    lone = page.locator("#rows .row:not(.context)").all_inner_texts()
    assert len(lone) == len(faulty().unpaired) == 2
    assert "only in the port" in "".join(lone) and "only in the reference" in "".join(lone)
    page.click("[data-filter=all]")
    page.click("#fold")
    folded = int(page.get_attribute("#tree", "aria-rowcount"))
    page.locator("#rows [aria-expanded=false] .twist").first.click()
    assert folded < int(page.get_attribute("#tree", "aria-rowcount")) < 20
    page.click("#unfold")
    assert int(page.get_attribute("#tree", "aria-rowcount")) > len(faulty().layers)


def test_users_texts_stay_text(show):
    page = show(hostile())
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    page.wait_for_selector(".plot svg")
    assert chosen(page) == HOSTILE
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2
    for selector in (".card h2", ".fix span", ".command code", ".plot figcaption", ".flagged td"):
        assert HOSTILE in page.locator(selector).all_text_contents(), selector
    page.fill("#search", HOSTILE)
    assert page.text_content("#matches") == "3 layers found"


CONTRASTS = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const light = (colour) => channels(colour).slice(0, 3)
    .map((c) => ((c / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, c, n) => sum + c * [0.2126, 0.7152, 0.0722][n], 0.05);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return channels(colour)[3] === 0 ? behind(node.parentElement) : colour;
  };
  const texts = [...document.querySelectorAll("body *")].filter((node) =>
    node.offsetParent && [...node.childNodes].some((child) => child.data?.trim()));
  const ratios = texts.map((node) => light(getComputedStyle(node).color) / light(behind(node)));
  return [light(behind(document.body)), Math.min(...ratios.map((r) => Math.max(r, 1 / r)))];
}"""


def test_light_and_dark_are_both_legible_and_a_narrow_window_fits(show):
    page = show(Run([faulty(), sound()]))
    brightness, contrast = page.evaluate(CONTRASTS)
    assert brightness > 0.9 and contrast >= 4.5
    page.emulate_media(color_scheme="dark")
    page.wait_for_selector("[data-theme=dark]")
    brightness, contrast = page.evaluate(CONTRASTS)
    assert brightness < 0.1 and contrast >= 4.5
    page.press("#theme", "Enter")
    assert page.evaluate(CONTRASTS)[0] > 0.9
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_any_chart_and_table_is_drawn_and_the_overview_leads_to_it(show):
    odd = [math.nan, 0.0, -1.0, math.inf, 1e-300, 1e300]
    series = [
        [],
        [Series("none", [], [])],
        [Series("one", [5], [5]), Series("limit", [5], [6], is_limit=True)],
        [Series("close", [1, 2], [1.0, 1.0 + 1e-16])],
        [Series("odd", [0, 1, 2, 3, 4, math.nan], odd), Series("short", [1, 2], [1])],
    ]
    charts = [
        Chart("Loss", "step", "loss", each, log, log, [(3, "here")])
        for each in series
        for log in (False, True)
    ]
    ragged = Table("Ragged", ["a"], [[], ["1", "2"]], [7])
    page = show(
        Run([sound()], sections=[Section("training", "sound", True, "", [*charts, ragged])])
    )
    page.locator("#overview a").last.click()
    page.wait_for_selector(".plot > svg path", state="attached")
    drawn = page.eval_on_selector_all(".plot > svg", "all => all.map(svg => svg.innerHTML)")
    assert len(drawn) == len(charts)
    assert not [svg for svg in drawn if re.search(r'="[^"]*(NaN|Infinity)', svg)]
    page.locator(".plot > svg").nth(4).press("End")
    assert page.locator(".plot .reading").nth(4).text_content() == "step 5: one 5 · limit 6"


def test_layers_without_numbers_and_results_without_layers(show):
    culprit = replace(faulty().culprits[0], measurement=None, error=None)
    shapeless = [replace(layer, own=None, accumulated=None) for layer in faulty().layers]
    cached = replace(faulty(), name="later", layers=[], unpaired=[])
    page = show(Run([replace(faulty(), layers=shapeless, culprits=[culprit]), cached]))
    assert "no own error" in page.text_content("#layer")
    page.select_option("#model", index=1)
    assert chosen(page) == MIXER and page.is_visible("#layer canvas") and page.is_hidden("#depth")


def test_10_000_layers_stay_small_and_only_those_in_view_are_built(show, tmp_path):
    result = deep(10_000)
    page = show(Run([result]))
    assert (tmp_path / "index.html").stat().st_size < 5e6
    assert page.is_visible("#layer canvas") and page.locator(".card").count() == 2
    page.click("#unfold")
    assert int(page.get_attribute("#tree", "aria-rowcount")) > 10_000
    assert page.locator("body *").count() < 2000
    page.fill("#search", "stages.200.lexicon")
    assert chosen(page) == "model.decoder.stages.200.lexicon"
    assert "To stay small" in page.text_content("#layer")
