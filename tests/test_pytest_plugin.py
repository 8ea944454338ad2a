import os
import re
import subprocess
import sys

import pytest

SUITE = """
import unittest
import pytest, torch
import gradtight as gt

UNWATCHED = torch.optim.Optimizer.__init__

def train(clear):
    model = torch.nn.Linear(4, 1)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(6, 8, 4):
        if clear:
            opt.zero_grad()
        model(x).square().mean().backward()
        opt.step()

@pytest.fixture
def trained(): train(clear=False)

@pytest.fixture
def broken(): raise KeyError

def test_sound():
    assert torch.optim.Optimizer.__init__ is not UNWATCHED
    train(clear=True)

def test_broken_probe(monkeypatch):
    from gradtight.audit.observer.steps import Steps
    monkeypatch.setattr(Steps, "step_begin", lambda *_: 1 / 0)
    train(clear=True)

def test_faulty(): train(clear=False)
def test_faulty_fixture(trained): pass
def test_own_failure(): train(clear=False); assert 1 == 2
def test_skips(): train(clear=False); pytest.skip()
def test_broken_fixture(broken): pass

@pytest.mark.gradtight_ignore
def test_not_audited():
    assert torch.optim.Optimizer.__init__ is UNWATCHED
    train(clear=False)

@pytest.mark.gradtight_ignore("stale-grad", reason="on purpose")
class TestSilenced:
    @pytest.mark.gradtight_ignore("clip")
    def test_silenced(self): train(clear=False)

@pytest.mark.gradtight_ignore("leak")
def test_other_rule(): train(clear=False)

@pytest.mark.gradtight_ignore("stale_grad")
def test_misspelt(): pass

@pytest.mark.xfail(strict=True)
def test_known(): train(clear=False)

class TestCase(unittest.TestCase):
    def test_unittest(self): train(clear=False)

def test_note():
    model, judge = torch.nn.Linear(4, 16), torch.nn.Linear(16, 64).eval()
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in torch.randn(6, 8, 4):
        opt.zero_grad()
        judge(model(x)).square().mean().backward()
        opt.step()

@pytest.mark.gradtight_ignore("stale-grad")
def test_own_audit():
    with gt.audit() as report:
        train(clear=False)
    assert [finding.rule for finding in report.findings] == ["stale-grad"]
"""


def run_pytest(folder, source, *arguments):
    """Loads this plugin alone, by the name of its entry point."""
    (folder / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-p", "gradtight", "-v", "--strict-markers", *arguments]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp("suite"), SUITE, "--gradtight").stdout


def test_the_tests_with_faults_fail(output):
    outcomes = {}
    for name, outcome in re.findall(r"::test_(\w+) ([A-Z]+) ", output):
        outcomes.setdefault(outcome, set()).add(name)
    assert outcomes == {
        "PASSED": {"sound", "not_audited", "silenced", "note", "own_audit"},
        "FAILED": {"faulty", "faulty_fixture", "own_failure", "other_rule", "unittest", "broken_probe"},
        "ERROR": {"broken_fixture", "misspelt"},
        "SKIPPED": {"skips"},
        "XFAIL": {"known"},
    }, output


def test_the_output_says_why(output):
    assert re.search(r"test_faulty _+\nerror\[stale-grad\].*\n  test_it\.py:15 +opt\.step\(\)", output)
    assert re.search(r"assert 1 == 2\n\n.*\n-+ Captured gradtight call -+\nerror\[stale-grad\]", output)
    assert re.search(r"gradtight: no verdict after 6 optimizer steps; a probe failed", output)
    assert "did you mean stale-grad?" in output
    assert "test_it.py::test_note: note[wasted-grad]" in output
    assert "audited 12 tests; 12 took optimizer steps" in output


def test_without_the_flag_nothing_is_loaded(tmp_path):
    source = """
import sys, pytest

@pytest.mark.gradtight_ignore("leak")
def test_it():
    assert "gradtight.pytest_plugin" in sys.modules
    assert not [name for name in sys.modules if name.startswith(("torch", "jinja2", "gradtight.report"))]
"""
    result = run_pytest(tmp_path, source)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_baseline_covers_only_the_tests_that_it_was_written_from(tmp_path):
    source = SUITE.partition("@pytest.fixture")[0] + "def test_old(): train(clear=False)\n"
    assert run_pytest(tmp_path, source, "--gradtight", "--gradtight-json=known.json").returncode == 1
    source = f"\n\n{source}def test_new(): train(clear=False)\n"
    output = run_pytest(tmp_path, source, "--gradtight", "--gradtight-baseline=known.json").stdout
    assert re.findall(r"::test_(\w+) ([A-Z]+) ", output) == [("old", "PASSED"), ("new", "FAILED")]
    assert "test_it.py::test_old: known[stale-grad]" in output
