import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradtight as gt
from gradtight.diff.format import frames
from gradtight.diff.format.trace import open_trace
from gradtight.diff.record.recorder import record
from gradtight.errors import GradtightError
from tests.diff.runs import batches, network, regression


def steps_of(run, path):
    record(run, path)
    return list(open_trace(path).jobs[0][0].steps())


def loop(step, make=lambda parameters: torch.optim.SGD(parameters, lr=0.1), build=lambda: network(8, 24, 3)):
    """A run whose every step is `step(loss, optimizer, scaler)`, where `loss()` runs the model."""

    def run():
        torch.manual_seed(0)
        model = build()
        optimizer = make(model.parameters())
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
        for x, y in batches():
            optimizer.zero_grad()
            step(lambda x=x, y=y: (model(x) - y).square().mean(), optimizer, scaler)

    return run


def plain(loss, optimizer, _):
    loss().backward()
    optimizer.step()


def scaled(loss, optimizer, scaler):
    scaler.scale(loss()).backward()
    scaler.step(optimizer)
    scaler.update()


def with_closure(loss, optimizer, _):
    def closure():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    optimizer.step(closure)


@pytest.mark.parametrize("half", [None, torch.float16, torch.bfloat16])
def test_recording_changes_no_bit_and_keeps_nothing_alive(tmp_path, half):
    run = regression(half=half, build=lambda: nn.Sequential(network(8, 24, 3), nn.Dropout()))
    expected, state = run().state_dict(), torch.get_rng_state()

    def checked():
        model = run()
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
        assert torch.equal(torch.get_rng_state(), state)
        weight = weakref.ref(model[0][0].weight)
        del model
        gc.collect()
        assert weight() is None

    assert len(steps_of(checked, tmp_path / "trace")) == 6


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("step", [scaled, with_closure])
def test_a_scaler_or_a_closure_leaves_the_trace_as_it_was(diff, step, fused):
    def make(parameters):
        return torch.optim.Adam(parameters, fused=fused)

    comparison = diff(loop(plain, make), loop(step, make))
    assert (comparison.same, comparison.unchecked) == (True, [])


def test_a_lazy_module_and_later_runs_of_a_closure(diff):
    def lbfgs(lr):
        return loop(with_closure, lambda p: torch.optim.LBFGS(p, lr, max_iter=3), lambda: nn.LazyLinear(3))

    assert diff(lbfgs(0.1), lbfgs(0.1)).same
    assert diff(lbfgs(0.1), lbfgs(0.2)).first.stage == "hyperparameters"


class Clipping(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner = torch.optim.SGD(parameters, lr=0.1)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        nn.utils.clip_grad_value_(self.param_groups[0]["params"], 0.01)
        self.inner.step()


def test_a_wrapper_and_its_optimizer_are_one_step_on_what_the_inner_one_gets(diff):
    def clipped(loss, optimizer, _):
        loss().backward()
        nn.utils.clip_grad_value_(optimizer.param_groups[0]["params"], 0.01)
        optimizer.step()

    comparison = diff(loop(clipped), loop(plain, Clipping))
    assert (comparison.same, comparison.steps["b"]) == (True, 6)


def overflowing(step):
    factors = iter([1, 1, 1e38, 1, 1, 1])
    return lambda loss, *rest: step(lambda: loss() * next(factors), *rest)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_a_scaler_skips_is_counted(tmp_path, fused):
    run = loop(overflowing(scaled), lambda parameters: torch.optim.SGD(parameters, fused=fused))
    steps = steps_of(run, tmp_path / "trace")
    assert [step.skipped for step in steps] == [False, False, True, False, False, False]
    assert steps[2].updates == steps[2].weights


def test_an_updater_lines_up_with_plain_amp_through_a_skip(diff):
    updaters = {}

    def minimize(loss, optimizer, scaler):
        if optimizer not in updaters:
            updaters[optimizer] = gt.Updater(optimizer, scaler=scaler)
        updaters[optimizer].minimize(loss())

    comparison = diff(loop(overflowing(scaled)), loop(overflowing(minimize)))
    assert (comparison.first, comparison.unchecked) == (None, [])


@pytest.mark.parametrize("with_scaler", [False, True])
@pytest.mark.parametrize("kind", ["norm", "value"])
def test_an_updaters_clipping_reads_as_a_plain_loops(diff, kind, with_scaler):
    def by_hand(limit):
        def step(loss, optimizer, scaler):
            scaler.scale(loss()).backward()
            scaler.unscale_(optimizer)
            getattr(nn.utils, f"clip_grad_{kind}_")(optimizer.param_groups[0]["params"], limit)
            scaler.step(optimizer)
            scaler.update()

        return loop(step)

    def ported(limit):
        @functools.cache
        def updater(optimizer, scaler):
            return gt.Updater(optimizer, scaler=scaler if with_scaler else None, **{f"clip_{kind}": limit})

        return loop(lambda loss, *rest: updater(*rest).minimize(loss()))

    comparison = diff(by_hand(0.02), ported(0.02))
    assert (comparison.same, comparison.unchecked) == (True, [])
    message = diff(by_hand(0.02), ported(0.01)).first.message
    assert message == diff(by_hand(0.02), by_hand(0.01)).first.message
    assert message.endswith("clipped at 0.02 in a and clipped at 0.01 in b")


def test_an_accumulation_may_weigh_its_losses_or_its_gradients(diff):
    def accumulating(early, late):
        def step(loss, optimizer, _):
            for _ in range(2):
                (loss() * early).backward()
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad *= late
            optimizer.step()

        return loop(step)

    comparison = diff(accumulating(0.5, 1), accumulating(1, 0.5))
    assert (comparison.same, comparison.unchecked) == (True, [])
    assert diff(accumulating(0.5, 1), accumulating(1, 1)).first.stage == "loss"


def test_a_backward_that_misses_the_scaler_is_named_with_its_line(diff):
    def unscaled(loss, optimizer, scaler):
        scaler.scale(torch.zeros(()))
        loss().backward()
        scaler.step(optimizer)
        scaler.update()

    first = diff(loop(scaled), loop(unscaled)).first
    assert (first.step, first.stage, first.factor) == (0, "gradient", 1 / 1024)
    assert "in b the loss was not scaled, but the gradient was unscaled by 1,024" in first.message
    assert (first.locations[0].run, first.locations[0].source) == ("b", "loss().backward()")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_second_forward_is_no_input(diff, reentrant):
    def checkpointed(loss, optimizer, _):
        anchor = torch.zeros((), requires_grad=True)
        checkpoint(lambda _: loss(), anchor, use_reentrant=reentrant).backward()
        optimizer.step()

    comparison = diff(loop(plain), loop(checkpointed))
    assert (comparison.same, comparison.unchecked) == (True, [])


def test_what_is_not_recorded_is_unchecked(diff):
    def busy(loss, optimizer, scaler):
        with torch.no_grad():
            for _ in range(17):
                loss()
        torch.vmap(nn.Linear(2, 2))(torch.ones(3, 2))
        plain(loss, optimizer, scaler)

    assert diff(loop(busy), loop(busy)).unchecked[:2] == [
        "in a, inputs past the first 16 without autograd in a step",
        "in a, inputs within a transform, a trace or a dispatch mode",
    ]


def test_a_full_disk_ends_the_trace_and_not_the_training(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("no space left")

    finished = []
    run = regression({"weights": lambda _: monkeypatch.setattr(frames, "append", full)})
    with pytest.raises(GradtightError, match=r"step 3 could not be recorded.*no space left"):
        record(lambda: finished.append(run()), tmp_path / "trace")
    trace = open_trace(tmp_path / "trace")
    assert (len(finished), trace.steps, trace.ending) == (1, 3, "cut")


@pytest.mark.parametrize(("layers", "clamped"), [(2, False), (40, False), (40, True)])
def test_a_trace_takes_under_100_bytes_a_tensor_a_step(tmp_path, layers, clamped):
    def clamp(model):
        for parameter in model.parameters():
            parameter.mul_(0.99)

    run = regression({"weights": clamp} if clamped else {}, None, steps=60, build=lambda: network(*[8] * layers, 3))
    record(run, tmp_path / "trace")
    assert (tmp_path / "trace").stat().st_size / 60 / (2 * layers) < 100


class Unbroken(torch.optim.Optimizer):
    """Unlike torch's own, it compiles without a graph break."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad, alpha=0.1)


def test_a_compiled_step_is_recorded_or_else_unchecked(diff):
    def compiled(loss, optimizer, _):
        loss().backward()
        torch.compile(lambda: optimizer.step(), backend="eager")()

    def beside_another(loss, optimizer, scaler):
        compiled(loss, optimizer, scaler)
        torch.optim.SGD([torch.zeros(1)]).step()

    rtol = 1e-6 if torch.__version__ < "2.13" else 0  # there a compiled SGD rounds in another way
    comparison = diff(loop(plain), loop(compiled), rtol=rtol)
    assert (comparison.first, comparison.unchecked) == (None, [])
    hidden = loop(beside_another, Unbroken)
    comparison = diff(hidden, hidden)
    assert comparison.verdict == "none"
    assert "compiled into a larger graph" in comparison.withheld[0]
