import json
from pathlib import Path

import pytest

from gradtight.cli.main import main

SCRIPT = """
import sys, torch
from torch import nn

torch.manual_seed(0)
net = model = nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(0.2), nn.Linear(8, 2))
if "--port" in sys.argv:
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(net)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(8):
    if "--port" in sys.argv and step == 5:
        net[1].negative_slope = 0.1
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my train.py").write_text(SCRIPT)


def test_one_command_finds_a_late_change_under_ddp(capfd):
    assert main(["compare", "--json", "d.json", "--html", "d.html", "my train.py", "'my train.py' --port"]) == 1
    text, told = capfd.readouterr()
    first = json.loads(Path("d.json").read_text())["first"]
    assert [first[key] for key in ("step", "module", "side", "random", "term")] == [5, "net.1", "output", False, None]
    assert "the first module that differs is net.1" in text
    assert "after step 7" in text  # the growth is that of the whole runs
    assert "<code>net.1</code>, in its output" in Path("d.html").read_text()
    assert "a second time" in told.splitlines()[0]


@pytest.mark.parametrize(
    ("program", "words"),
    [("gone.py", "there is no script"), ("A=1 python x.py", "needs a shell"), ("'x", "cannot split"), ("", "nothing")],
)
def test_a_wrong_program_is_refused_before_either_runs(capfd, program, words):
    assert main(["compare", "my train.py", program]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert words in line


def test_a_program_without_a_step_gives_no_verdict(capfd):
    assert main(["compare", "python -c 'raise SystemExit(4)'", "my train.py"]) == 3
    assert "in a, the program failed with status 4" in capfd.readouterr().err
