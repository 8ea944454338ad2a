import argparse
import sys

import pytest

from gradtight.cli import program
from gradtight.errors import GradtightError


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    parser = argparse.ArgumentParser()
    command = parser.add_subparsers().add_parser("audit")
    command.add_argument("--sarif")
    program.add_to(command)
    return lambda line: parser.parse_args(["audit", *line.split()])


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("train.py --steps 9 --s 1 -m x -h -- y", "PYTHON train.py --steps 9 --s 1 -m x -h -- y"),
        ("-m pkg.train --steps 9 -- y", "PYTHON -m pkg.train --steps 9 -- y"),
        ("-- torchrun --nproc-per-node 2 -m train", "torchrun --nproc-per-node 2 -m train"),
        ("-- train.py 1", "PYTHON train.py 1"),
        ("sh run.sh", "sh run.sh"),
    ],
)
def test_what_follows_the_program_is_its_own(parse, line, command):
    options = parse(f"--steps 3 {line}")
    assert options.steps == 3
    assert program.command_of(options) == [sys.executable if w == "PYTHON" else w for w in command.split()]


@pytest.mark.parametrize("line", ["", "--", "-m", "missing.py"])
def test_no_program_is_refused(parse, line):
    with pytest.raises(GradtightError, match="give SCRIPT"):
        program.command_of(parse(line))


@pytest.mark.parametrize("count", ["0", "-1", "many"])
def test_steps_must_be_a_count(parse, count):
    with pytest.raises(SystemExit, match="2"):
        parse(f"--steps={count} train.py")
