"""A torch that has moved a private name is met with one sentence, and costs no more than needs that name."""

import subprocess
import sys
from importlib import import_module
from pkgutil import iter_modules

import pytest
import torch

import gradtight as gt
from gradtight import _torch
from gradtight._torch import check

LOOP = """
net = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(net.parameters())
for x in torch.randn(6, 4, 2):
    optimizer.zero_grad()
    net(x).sum().backward()
    optimizer.step()
"""


def sentence(name):
    return f"torch {torch.__version__} no longer has {name}, which gradtight relies on: upgrade gradtight, or install"


def run(folder, script, *command):
    (folder / "train.py").write_text(script)
    return subprocess.run([sys.executable, *command, "train.py"], cwd=folder, capture_output=True, text=True)


def test_this_torch_has_every_name():
    for module in iter_modules(_torch.__path__):
        import_module(f"gradtight._torch.{module.name}")
    check.check_torch()


def test_a_moved_name_stops_training_and_costs_an_audit_only_its_verdict(tmp_path):
    script = f"""
import torch
del torch._C._current_graph_task_id
import gradtight as gt
with gt.audit() as report:
    exec({LOOP!r})
print(report.verdict, report)
gt.Updater(optimizer)
"""
    result = run(tmp_path, script)
    expected = sentence("torch._C._current_graph_task_id")
    assert result.stdout.startswith("none") and expected in " ".join(result.stdout.split())
    assert result.stderr.splitlines()[-1].startswith(f"gradtight.errors.GradtightError: {expected}")


@pytest.mark.parametrize("command", [["audit"], ["record", "--out", "trace"]])
def test_a_watched_program_runs_to_its_end(command, tmp_path):
    # The watcher starts as `import torch` ends, so the name must be gone before that.
    script = f"""
import sys
def remove(event, arguments):
    if event == "import" and arguments[0].startswith("gradtight") and "torch.optim" in sys.modules:
        vars(sys.modules["torch"]._C).pop("_current_autograd_node", None)
sys.addaudithook(remove)
import torch
{LOOP}
print("trained")
"""
    result = run(tmp_path, script, "-m", "gradtight", *command)
    assert "trained" in result.stdout and "Traceback" not in result.stderr
    assert result.returncode != 0
    assert sentence("torch._C._current_autograd_node") in " ".join((result.stdout + result.stderr).split())


@pytest.mark.parametrize("declare", [check.alias, check.getter])
@pytest.mark.parametrize("path", ["torch._gone.inner", "torch.Tensor._gone", "torch.nn.Module()._gone"])
def test_a_rare_name_stops_only_its_user(declare, path, monkeypatch):
    monkeypatch.setattr(check, "_missing", [])
    use = declare(path, rare=True)
    check.check_torch()
    with pytest.raises(gt.GradtightError, match=r"no longer has torch.*_gone"):
        use(torch.ones(1))
    declare(path)
    with pytest.raises(gt.GradtightError, match=r"no longer has torch.*_gone"):
        check.check_torch()


def test_a_guarded_function_names_a_private_attribute_and_passes_other_errors_on():
    read = check.guarded(getattr)
    with pytest.raises(gt.GradtightError, match=r"no longer has Tensor\._gone"):
        read(torch.ones(1), "_gone")
    with pytest.raises(AttributeError):
        read(torch.ones(1), "misspelt")
