import pytest
import torch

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
