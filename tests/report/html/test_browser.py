"""The pages as Chromium lays them out. One start of the browser measures them all."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from gradtight.report.html import pages
from tests.report.records import MARKUP, leaking_gan, made_up, made_up_diff

CHROMIUM = shutil.which("chromium")
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --window-size=1200,900 --dump-dom"
HOST = '<div id="host"><h1 class="error">a</h1><p class="card small"><code>b</code></p><svg><text/></svg></div>'

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    whole = {
        "leak": (1100, pages.audit(leaking_gan())),
        "phone": (380, pages.audit(made_up(1, text=MARKUP))),
        "crowd": (1100, pages.audit(made_up(2))),
        "long names": (1100, pages.audit(made_up(3, optimizers=64, losses=64, text=MARKUP))),
        "diff": (1100, pages.diff(made_up_diff(MARKUP), MARKUP, MARKUP)),
    }
    body = [
        f'<iframe data-case="{name}" width="{width}" srcdoc="{html.escape(page)}"></iframe>'
        for name, (width, page) in whole.items()
    ]
    body += [
        f'<div data-case="{scheme}" style="color-scheme: {scheme}">{leaking_gan()._repr_html_()}</div>'
        for scheme in ("light", "dark")
    ]
    script = Path(__file__).with_name("measure.js").read_text()
    page = folder / "page.html"
    page.write_text(f'<!doctype html><meta charset="utf-8"><script>{script}</script>{HOST}{"".join(body)}', "utf-8")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *FLAGS.split(), *as_root, f"--user-data-dir={folder / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=300).stdout
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))


@pytest.mark.parametrize("case", ["leak", "light", "dark"])
def test_one_path_is_red_in_light_and_dark(measured, case):
    page = measured[case]
    assert [red > 2 * max(green, blue) for red, green, blue in page["routes"]] == [False, True, False]
    dark, light = (page["background"], page["ink"]) if case == "dark" else (page["ink"], page["background"])
    assert max(dark) < 60 < 220 < min(light)


@pytest.mark.parametrize("case", ["leak", "phone", "crowd", "long names", "diff"])
def test_no_label_is_cut_or_covered_and_the_page_fits_its_window(measured, case):
    assert (measured[case]["collisions"], measured[case]["overflow"]) == ([], 0)


def test_a_notebook_keeps_its_own_styles(measured):
    beside_reports, alone = measured["host"]
    assert beside_reports == alone != []
