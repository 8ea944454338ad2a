import json
import re
import runpy
import socket
from pathlib import Path

import pytest
import torch

import gradtight as gt
from gradtight.audit.rules import NAMES
from gradtight.cli.main import main
from gradtight.report import rule_pages
from tests.report.records import ROOT

# Forks two ranks for each script, so that torch is imported once.
RANKS = """
import multiprocessing, os, runpy, sys
import torch._dynamo

def run(script, rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[1])
    runpy.run_path(script)

for script in ("wrong.py", "right.py"):
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(script, rank)) for rank in (0, 1)]
    [rank.start() for rank in ranks]
    [rank.join() for rank in ranks]
    assert [rank.exitcode for rank in ranks] == [0, 0]
"""
# A page whose loops need ranks has them take 8 steps each.
OF_RANKS = [rule for rule in NAMES if "init_process_group" in rule_pages.markdown(rule)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_scripts(rule):
    given, wrong, right = re.findall(r"```python\n(.*?)```", rule_pages.markdown(rule), re.DOTALL)
    Path("wrong.py").write_text(given + wrong)
    Path("right.py").write_text(given + right)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("rule", [rule for rule in NAMES if rule not in OF_RANKS])
def test_the_wrong_loop_raises_the_rule_and_the_right_one_is_clean(rule):
    write_scripts(rule)
    torch.manual_seed(0)
    with gt.audit() as wrong:
        runpy.run_path(str(Path("wrong.py").absolute()))
    with gt.audit() as right:
        runpy.run_path(str(Path("right.py").absolute()))
    only_a_note = "This is a note" in rule_pages.markdown(rule)
    assert [f.rule for f in (wrong.findings if only_a_note else wrong.problems)] == [rule], wrong
    assert (right.verdict, right.unchecked) == ("clean", []), right
    assert rule not in [finding.rule for finding in right.findings], right


@pytest.mark.parametrize("rule", OF_RANKS)
def test_so_do_the_loops_for_ranks_and_every_kind_of_file_says_it(rule):
    write_scripts(rule)
    Path("ranks.py").write_text(RANKS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    assert main(["audit", "--json", "a.json", "--html", "a.html", "--sarif", "a.sarif", "ranks.py", port]) == 1
    report = json.loads(Path("a.json").read_text())
    assert (report["steps"], report["failure"]) == (16, None)
    assert [(f["rule"], Path(f["locations"][0]["file"]).name) for f in report["findings"]] == [(rule, "wrong.py")]
    assert f"error[{rule}]" in Path("a.html").read_text("utf-8")
    assert json.loads(Path("a.sarif").read_text())["runs"][0]["results"][0]["ruleId"] == rule


def test_the_docs_link_to_every_page_with_its_own_summary():
    rows = re.findall(r"^\| \[`(.+?)`\]\((.+?)\) \| (.+?) \|", (ROOT / "docs" / "rules.md").read_text(), re.MULTILINE)
    linked = {rule: ((ROOT / "docs" / link).read_text(), summary) for rule, link, summary in rows}
    pages = {rule: (rule_pages.markdown(rule), rule_pages.summary(rule)) for rule in NAMES}
    assert linked == pages, "run python docs/update_rules.py"
