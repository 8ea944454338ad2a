import copy
import multiprocessing
import threading
import warnings

import pytest
import torch

import gradtight as gt
from gradtight.diff.record.recorder import record
from gradtight.errors import GradtightWarning
from gradtight.testing import assert_same_training
from tests.diff.runs import gan, regression


def test_equal_runs_pass_and_a_difference_is_explained():
    assert_same_training(gan(), gan())
    with pytest.raises(AssertionError, match=r"(?s)different\[gradient\]: step 7, opt_g.*gen\.2\.weight.*runs\.py"):
        assert_same_training(gan(), gan("gradient", 7))
    assert_same_training(gan(), gan("gradient", 7), rtol=1e-4)


def test_runs_that_do_not_train_fail():
    with pytest.raises(AssertionError, match="neither run"):
        assert_same_training(list, list)


def test_runs_without_a_verdict_fail(tmp_path):
    record(gan(), path := tmp_path / "trace")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(AssertionError, match=r"(?s)could not be compared.*cut off"):
        assert_same_training(gan(), path)


def test_a_call_without_effect_in_one_run_is_a_warning():
    def validate(model):
        model(torch.ones(2, 8))

    with pytest.warns(GradtightWarning, match="inputs to model in b"):
        assert_same_training(regression(), regression({"weights": validate}))


def test_a_runs_own_error_comes_through_and_the_hooks_are_gone():
    before = torch.amp.GradScaler.step, torch.amp.GradScaler.unscale_, torch.nn.Module._call_impl
    with pytest.raises(ZeroDivisionError):
        assert_same_training(gan(), lambda: 1 / 0)
    assert before == (torch.amp.GradScaler.step, torch.amp.GradScaler.unscale_, torch.nn.Module._call_impl)


def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()


def test_a_child_that_trains_costs_the_verdict_and_any_other_is_named():
    with pytest.raises(AssertionError, match=r"(?s)could not be compared.*in b, the steps of child processes"):
        assert_same_training(regression(), lambda: (regression()(), in_child(regression())))
    with pytest.warns(GradtightWarning, match="in b, child processes"):
        assert_same_training(regression(), lambda: (regression()(), in_child(list)))


def test_runs_whose_training_thread_fails_have_no_verdict(monkeypatch):
    def run():
        thread = threading.Thread(target=lambda: (regression()(), 1 / 0))
        thread.start()
        thread.join()

    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    with pytest.raises(AssertionError, match=r"(?s)could not be compared.*thread failed with ZeroDivisionError"):
        assert_same_training(run, run)
    with gt.audit() as report:
        run()
    assert report.verdict == "none"


def test_an_average_that_was_made_beforehand_is_compared():
    net, average = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
    start = copy.deepcopy(net.state_dict())

    def run(decay):
        net.load_state_dict(start)
        average.load_state_dict(start)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            net(torch.ones(4)).square().sum().backward()
            optimizer.step()
            average.weight.data.lerp_(net.weight.data, 1 - decay)

    with warnings.catch_warnings(action="error", category=GradtightWarning):
        assert_same_training(lambda: run(0.9), lambda: run(0.9))
    with pytest.raises(AssertionError, match=r"different\[buffers\]"):
        assert_same_training(lambda: run(0.9), lambda: run(0.5))
