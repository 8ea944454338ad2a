"""The manual's code runs, and its links lead somewhere."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gradtight as gt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def name_of(page):
    return page.name


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=name_of)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join([*BLOCK.findall(page.read_text("utf-8")), "reached_the_end = True"]), "utf-8")
    assert runpy.run_path(str(script), run_name="__main__")["reached_the_end"]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings], anchor


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in gt.__all__ if f"gt.{name}" not in page] == []


def test_the_readmes_audit_is_what_the_command_prints():
    command, shown = re.search(r"```console\n\$ (.*?)\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL).groups()
    done = subprocess.run([sys.executable, "-m", *command.split()], cwd=ROOT, capture_output=True, text=True)
    assert shown in done.stderr


def test_the_readmes_loop_trains():
    G, D = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    before = [each.clone() for each in (G.weight, D.weight)]
    names = {"G": G, "D": D, "opt_g": torch.optim.SGD(G.parameters()), "opt_d": torch.optim.SGD(D.parameters())}
    names |= {"loader": torch.randn(2, 4, 2), "noise": lambda: torch.randn(4, 2)}
    names |= {"d_loss": lambda real, fake: (fake - real).mean(), "g_loss": lambda fake: -fake.mean()}
    exec(re.search(r"```py\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)[1], names)
    assert not any(map(torch.equal, before, (G.weight, D.weight)))
