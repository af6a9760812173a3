"""The size of the report of 10,000 layers, and how long Chromium takes to open and search it."""

import statistics
import sys
import tempfile
from pathlib import Path

from common import seconds

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.browsing import chromium
from tests.reported import deep

PAINTED = """() => new Promise((done) =>
  requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"""
SEARCHED = """() => {
  const search = document.getElementById("search"), started = performance.now();
  search.value = "mixer";
  search.dispatchEvent(new Event("input"));
  document.body.getBoundingClientRect();
  return performance.now() - started;
}"""


def opened(browser, path):
    """Milliseconds to the first whole frame, those of its main thread's CPU, and for a search."""
    page = browser.new_page(offline=True, viewport={"width": 1440, "height": 900})
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})
    page.goto(path.as_uri())
    painted = page.evaluate(PAINTED)
    used = {each["name"]: each["value"] for each in tools.send("Performance.getMetrics")["metrics"]}
    times = painted, 1e3 * used["TaskDuration"], page.evaluate(SEARCHED)
    assert page.locator("#rows .row").count()
    page.close()
    return times


def main():
    result = deep(10_000)
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        path = Path(folder, "index.html")
        written = seconds(lambda: result.save_html(path))
        times = [opened(browser, path) for _ in range(5)]
        opens, works, searches = map(statistics.median, zip(*times, strict=True))
        print(f"{len(result.layers)} layers, {len(result.culprits)} culprits")
        print(f"{path.stat().st_size / 1e6:.2f} MB, written in {written:.1f} s")
        print(f"opens in {opens:.0f} ms, with {works:.0f} ms of CPU; searches in {searches:.0f} ms")


if __name__ == "__main__":
    main()
