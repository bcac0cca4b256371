"""Takes the README's picture of a run's report, with Chromium from PATH.

python -m benchmarks.report_picture runs/flights/reports/RUN.html docs/images/report.png
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

# Chromium would otherwise try to reach its maker's servers.
QUIET_FLAGS = [
    f"--disable-{feature}"
    for feature in ("gpu", "quic", "background-networking", "component-update", "sync")
]
_WIDTH = 1180


def find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)


def main(report: Path, picture: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=QUIET_FLAGS)
        page = browser.new_page(viewport={"width": _WIDTH, "height": 2400})
        page.set_content(report.read_text(encoding="utf-8").replace(f"{Path.cwd()}/", ""))
        cut = page.locator("#evaluation").bounding_box()
        assert cut is not None
        page.screenshot(path=picture, clip={"x": 0, "y": 0, "width": _WIDTH, "height": cut["y"]})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
