import json
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path
from textwrap import dedent

import psutil
import pytest
import torch

from gradtight.errors import GradtightError
from gradtight.launch.command import launch

WATCHER = "step_counter:StepCounter"
TRAIN = """
import os, signal, sys, torch

class Descent(torch.optim.Optimizer):
    # Built without `add_param_group`, which spends seconds on importing the compiler.
    def __init__(self):
        self.__setstate__({"defaults": {}, "state": {}, "param_groups": []})

    def step(self):
        pass

def train(steps):
    optimizer = Descent()
    for _ in range(steps):
        optimizer.step()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()

    def run(source, command=(sys.executable, "train.py"), prelude=TRAIN, **options):
        Path("train.py").write_text(prelude + dedent(source))
        outcome = launch(command, WATCHER, tmp_path / "out", **options)
        return outcome, [json.loads(path.read_text()) for path in outcome.outputs]

    return run


def test_a_program_without_torch_sees_no_difference(run, tmp_path, monkeypatch, capfd):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("mark = 'mine'")
    source = """
        import importlib.util, signal, sys
        importlib.util.find_spec("torch")
        print(sys.argv, sys.path, __name__, getattr(sys.modules.get("sitecustomize"), "mark", None))
        print("torch" in sys.modules, "gradtight" in sys.modules, signal.getsignal(signal.SIGINT))
        sys.exit(7)
    """
    command = [sys.executable, "train.py", "--lr", "a b"]
    for path in ("", str(tmp_path / "site")):
        monkeypatch.setenv("PYTHONPATH", path)
        outcome, seen = run(source, command, prelude="")
        watched = capfd.readouterr()
        subprocess.run(command, check=False)
        assert watched == capfd.readouterr()
        assert (outcome.returncode, seen, outcome.problems) == (7, [], [])
    assert "mine" in watched.out


def test_every_kind_of_child_and_of_exit_is_seen(run):
    outcome, seen = run("""
        import multiprocessing, torch.multiprocessing

        def ends(how):
            train(2)
            if how == "hard":
                os._exit(0)
            if how == "term":
                signal.raise_signal(signal.SIGTERM)

        def fails(rank):
            train(3)
            raise ValueError("in the child")

        if __name__ == "__main__":
            train(1)
            for how, status in [("returns", 0), ("hard", 0), ("term", -signal.SIGTERM)]:
                child = multiprocessing.get_context("fork").Process(target=ends, args=[how])
                child.start()
                child.join()
                assert child.exitcode == status
            list(torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork"))
            try:
                torch.multiprocessing.spawn(fails)
            except torch.multiprocessing.ProcessRaisedException:
                raise ValueError("in the parent")
    """)
    assert (outcome.returncode, outcome.problems, outcome.unfinished) == (1, [], [])
    ends = [(process["steps"], process["error"]) for process in seen]
    assert ends == [(1, "in the parent"), (2, None), (2, None), (2, None), (3, "in the child")]


def test_steps_ends_all_ranks_quietly_whatever_the_script_catches(run, capfd):
    source = """
        torch.distributed.init_process_group("gloo")
        print(os.getpid())
        while True:
            try:
                torch.distributed.barrier()
                train(1)
            except BaseException:
                print("caught")
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    outcome, seen = run(source, [*torchrun, "--local-addr=127.0.0.1", "train.py"], steps=5)
    assert (outcome.returncode, outcome.stopped) == (0, True)
    assert outcome.problems + outcome.unfinished + outcome.absent == []
    assert sorted((process["rank"], process["steps"]) for process in seen) == [(0, 5), (1, 5)]
    out, err = capfd.readouterr()
    assert "caught" not in out
    assert "Traceback" not in err
    pids = {int(line) for line in out.splitlines() if line.isdecimal()}
    assert pids
    assert {p.status() for p in psutil.process_iter() if p.pid in pids} <= {psutil.STATUS_ZOMBIE}


def test_an_environment_without_gradtight_and_a_handler_that_chains(run, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    packages = next((tmp_path / "other").glob("lib/*/site-packages"))
    for entry in Path(torch.__file__).parents[1].iterdir():
        if "gradtight" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    source = """
        previous = signal.signal(signal.SIGTERM, lambda *given: callable(previous) and previous(*given))
        signal.raise_signal(signal.SIGTERM)
        train(2)
    """
    outcome, seen = run(source, [str(tmp_path / "other/bin/python"), "-m", "train"], steps=3)
    assert (outcome.returncode, outcome.stopped) == (0, False)
    assert seen == [{"steps": 2, "rank": 0, "error": None}]


def test_a_failing_watcher_is_reported_and_does_not_fail_the_program(run):
    outcome, _ = run("train(1)", settings={"fail": True})
    assert outcome.returncode == 0
    assert outcome.problems == ["the watcher of rank 0 failed to finish: OSError('disk full')"]


def test_a_missing_command_is_refused(run):
    with pytest.raises(GradtightError, match="cannot run no-such-command"):
        run("", ["no-such-command"])


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_an_interrupt_arrives_once_and_stdin_is_the_programs(tmp_path, send):
    program = """
        import signal, sys
        signal.signal(signal.SIGINT, lambda *_: print("interrupt", flush=True))
        print("ready", flush=True)
        print(input())
    """
    launcher = f"""
        import pathlib, signal, sys
        from gradtight.launch.command import launch
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` would have it ignored.
        outcome = launch([sys.executable, "-c", {dedent(program)!r}], "", pathlib.Path({str(tmp_path)!r}))
        print(outcome.interrupted, "torch" in sys.modules)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", dedent(launcher)], start_new_session=True, **pipes) as child:
        assert child.stdout.readline() == "ready\n"
        send(child.pid, signal.SIGINT)
        assert child.stdout.readline() == "interrupt\n"
        assert child.communicate("typed\n")[0] == "typed\nTrue False\n"


def test_a_child_is_reached_whatever_environment_it_is_given(run):
    Path("child.py").write_text("import os; print(os.environ['GRADTIGHT_LAUNCH'], os.environ['PYTHONPATH'])")
    source = """
        import os, subprocess, sys
        child = [sys.executable, "child.py"]
        assert os.environ["GRADTIGHT_LAUNCH"].encode() in subprocess.check_output(child, env={})
        told = [subprocess.check_output(child, env={b"PYTHONPATH": b"mine"})]
        os.environ.clear()
        os.environ["PYTHONPATH"] = "mine"
        os.system(" ".join([*child, "> told"]))
        told += [subprocess.check_output(child), open("told", "rb").read()]
        assert dict(os.environ) == {"PYTHONPATH": "mine"}
        assert all(b"boot" + os.pathsep.encode() + b"mine" in line for line in told), told
    """
    assert run(source, prelude="")[0].returncode == 0


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not list a process's mapped files")
def test_torch_without_a_watcher_is_named_and_other_helpers_are_not(run):
    Path("helper.py").write_text("import time; time.sleep(0.5)")
    stages = f"env -i {sys.executable} helper.py; {sys.executable} -I train.py --token secret"
    outcome, seen = run("import time; time.sleep(0.5)", ["sh", "-c", stages])
    (problem,) = outcome.problems
    assert (seen, "train.py` ran torch unwatched" in problem, "secret" in problem) == ([], True, False)


def test_a_killed_or_failed_child_and_a_rank_elsewhere_are_told(run):
    outcome, _ = run("""
        from torch.testing._internal.distributed.fake_pg import FakeStore

        if not os.fork():
            train(1)
            os.kill(os.getpid(), signal.SIGKILL)
        os.wait()
        if not os.fork():
            train(1)
            raise KeyError
        os.wait()
        torch.distributed.init_process_group("fake", rank=1, world_size=3, store=FakeStore())
        train(1)
    """)
    assert (outcome.returncode, outcome.problems) == (0, [])
    failed, killed = outcome.unfinished
    assert ("failed with KeyError" in failed, "was killed" in killed) == (True, True)
    assert "2 of 3 ranks" in outcome.absent[0]


def test_failures_that_the_commands_status_hides(run):
    source = """
        import multiprocessing, threading

        def before_its_first_step():
            torch.optim.Optimizer.add_param_group = lambda *_: None
            torch.optim.SGD([torch.ones(1)])
            raise KeyError

        fork = multiprocessing.get_context("fork").Process
        for kind, work in [
            (fork, before_its_first_step),
            (fork, lambda: (train(1), sys.exit(4))),
            (fork, lambda: (train(1), os._exit(5))),
            (fork, lambda: (train(1), sys.exit(0))),
            (fork, lambda: [][0]),  # no trainer
            (threading.Thread, lambda: (train(1), 1 / 0)),
            (threading.Thread, lambda: int("no trainer")),
        ]:
            worker = kind(target=work)
            worker.start()
            worker.join()
        sys.exit("the loss is bad")
    """
    outcome, _ = run(source, ["sh", "-c", f"{sys.executable} train.py | cat"])
    causes = {sentence.partition(" with ")[2].partition(":")[0] for sentence in outcome.unfinished}
    assert outcome.returncode == 0
    assert causes == {"KeyError", "ZeroDivisionError", "exit status 1", "exit status 4", "exit status 5"}


def test_an_exit_that_the_program_catches_is_no_failure(run):
    outcome, _ = run("""
        try:
            exit(2)
        except SystemExit:
            train(1)
    """)
    assert (outcome.returncode, outcome.problems, outcome.unfinished) == (0, [], [])
