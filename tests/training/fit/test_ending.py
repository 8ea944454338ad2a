"""Where a run starts and ends: epochs, a take-over, a stop, and the best checkpoint."""

import math

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, StepLR

import gradtight as gt
from gradtight.training.distributed.world import rank
from tests.ranks import on_ranks
from tests.training import runs
from tests.training.runs import Crash, assert_same, at_step, batches, crash, everything, fit, gan, hook, line, rows


class Stream:
    """Of unknown length."""

    def __iter__(self):
        return iter(batches(5))


def quietly(engine, loader=None, **options):
    return engine.fit(loader or batches(), progress=False, **options)


def steps_of(out):
    return [row["step"] for row in rows(out)]


def test_epochs_equal_their_steps_across_a_crash(tmp_path):
    fit(by_steps := gan(), tmp_path / "a", steps=15)
    expected = everything(by_steps)
    with pytest.raises(Crash):
        fit(gan(callbacks=[at_step(8, crash)]), tmp_path / "b", None, epochs=3, checkpoint_every=3)
    for _ in range(2):
        fit(engine := gan(start=5), tmp_path / "b", None, epochs=3)
        assert_same(everything(engine), expected)
        assert rows(tmp_path / "b") == rows(tmp_path / "a")
    with pytest.raises(gt.GradtightError, match="past epochs=2"):
        fit(gan(), tmp_path / "b", None, epochs=2)


@pytest.mark.parametrize("log_every", [3, 5])
def test_epochs_of_unknown_length_end_validated_and_saved(tmp_path, log_every):
    options = {"epochs": 2, "out": tmp_path, "log_every": log_every, "checkpoint_every": 5}
    last = quietly(line(), Stream(), validate=lambda: {"x": 1}, **options)
    assert (last["step"], last["val/x"]) == (10, 1) and "p/loss" in last and runs.saved_steps(tmp_path) == [5, 10]
    assert quietly(line(), Stream(), validate=crash, **options) == last


@pytest.mark.parametrize("options", [{}, {"steps": 1, "epochs": 1}, {"epochs": 1.5}, {"steps": 1, "start_step": 2}])
def test_a_length_that_makes_no_sense_is_refused(options):
    with pytest.raises(gt.GradtightError, match=r"steps|epochs"):
        quietly(line(), **options)


def stopper(event, step, on_rank=0):
    return hook(event, lambda engine, *_: engine.stop() if (engine.step_count, rank()) == (step, on_rank) else None)


STOPS = [("batch_end", 6), ("batch_end", 7), ("after_validation", 0), ("after_validation", 8), ("after_log", 6)]
STOPS += [("epoch_end", 5), ("epoch_end", 10), ("after_checkpoint", 3)]


def _stop_and_go_on(folder, wrap, stops):
    fit(engine := gan(wrap), folder / "whole")
    expected = everything(engine)
    for event, step in stops:
        out, ends = folder / f"{event}{step}", []
        callbacks = [stopper(event, step, on_rank=int(bool(wrap))), hook("fit_end", ends.append)]
        last = fit(gan(wrap, callbacks=callbacks), out, checkpoint_every=3)
        assert last["step"] == step == runs.saved_steps(out)[-1] and "val/size" in last and len(ends) == 1
        assert [row["step"] for row in rows(out) if "val/size" in row].count(step) == 1
        assert event != "batch_end" or steps_of(out).count(step) == 1
        fit(engine := gan(wrap, start=5), out)
        assert_same(everything(engine), expected)


def test_a_stop_from_any_callback_ends_a_run_that_can_go_on(tmp_path):
    _stop_and_go_on(tmp_path, None, STOPS)


def test_loggers_hear_each_row_and_leave_training_alone(tmp_path):
    heard = []
    fit(plain := gan(), tmp_path)
    expected = everything(plain)
    fit(engine := gan(callbacks=[hook("after_log", lambda _, row: heard.append(row) or runs.noise())]), None)
    assert_same(everything(engine), expected)
    assert heard == rows(tmp_path) and rows(tmp_path)[0]["step"] == 0
    fit(plain := gan(), tmp_path / "late", validate_at_start=False)
    assert rows(tmp_path / "late") == heard[1:]


@pytest.mark.parametrize("schedule", [lambda opt: StepLR(opt, 2, 0.5), lambda opt: ExponentialLR(opt, 0.5)])
def test_taking_over_equals_the_loop_that_went_on(tmp_path, schedule):
    class Shuffled:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return (batch.roll(self.epoch) for batch in batches())

    def made():
        engine = line(torch.optim.Adam, schedule=schedule, scheduler_interval="epoch")
        return engine, (engine.modules["net"], engine.updaters["u"].optimizer, engine.updaters["u"].scheduler)

    torch.manual_seed(0)
    net, loader = torch.nn.Linear(3, 2), Shuffled()
    scheduler = schedule(optimizer := torch.optim.Adam(net.parameters(), 0.05))
    for epoch in range(6):
        if epoch == 3:
            torch.save([each.state_dict() for each in (net, optimizer, scheduler)], tmp_path / "old.pt")
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            net(batch).square().mean().backward()
            optimizer.step()
        scheduler.step()

    def take_over(loaded, **options):
        engine, parts = made()
        for part, state in zip(parts[:loaded], torch.load(tmp_path / "old.pt", weights_only=True), strict=False):
            part.load_state_dict(state)
        quietly(engine, Shuffled(), start_step=12, start_epoch=3, **options)
        return engine

    take_over(3, steps=18, out=tmp_path / "run", validate=dict)
    requeued = take_over(3, epochs=6, out=tmp_path / "run")
    assert_same(runs.weights(requeued), list(net.state_dict().values()))
    assert steps_of(tmp_path / "run") == [12, 18, 20, 24]
    if isinstance(scheduler, StepLR):
        with pytest.raises(gt.GradtightError, match="still at its start"):
            take_over(2, epochs=6)
    else:
        assert_same(runs.weights(take_over(2, epochs=6)), list(net.state_dict().values()))


SCORES = {0: 5, 2: 4, 4: 4.5, 6: 3, 7: 9, 8: 3, 10: math.nan, 12: 3.5, 14: 6, 16: 1}


def scored(out, wrap=None, *, patience=3, steps=16, start=0, also=(), **options):
    engine = gan(wrap, start=start, callbacks=[gt.KeepBest("val/score", patience=patience), *also])
    options = {"validate_every": 2, "checkpoint_every": 1, "keep": 1} | options
    fit(engine, out, steps, validate=lambda: {"score": SCORES[engine.step_count]}, **options)
    return engine


def _best_survives(folder, wrap, crashes):
    fit(at_best := gan(wrap), None, 6)
    whole = scored(folder / "whole", wrap)
    expected = everything(whole)
    assert whole.step_count == 12 and runs.saved_steps(folder / "whole") == [6, 12]
    for step in crashes:
        with pytest.raises(Crash):
            scored(folder / str(step), wrap, also=[at_step(step, crash)])
        for _ in range(2):  # the second finds a run that has stopped
            assert_same(everything(scored(folder / str(step), wrap, start=5)), expected)
            assert runs.saved_steps(folder / str(step)) == [6, 12]
    gt.load_weights(net := gan(wrap, start=9).modules["G"], folder / "whole", "G", best=True, ema=True)
    with at_best.callbacks[0].applied() as averaged:
        assert_same(*(list(map(runs.whole, each.state_dict().values())) for each in (net, averaged)))
    if rank() == 0:  # alone, and into a network without a wrapper
        gt.load_weights(gan().modules["G"], folder / "whole", "G")


def test_the_best_and_the_patience_survive_a_crash(tmp_path):
    _best_survives(tmp_path, None, [1, 6, 7, 11])


def test_more_patience_goes_on_and_a_closing_validation_uses_none(tmp_path):
    scored(tmp_path, steps=7)
    assert scored(tmp_path).step_count == 12
    assert scored(tmp_path, patience=5).callbacks[1].value == 1 and runs.saved_steps(tmp_path) == [16]


def test_a_fork_has_a_best_of_its_own_and_a_removed_keeper_loses_none(tmp_path):
    scored(tmp_path / "a")
    assert scored(tmp_path / "b", steps=14, resume=tmp_path / "a").callbacks[1].step == 14
    fit(gan(), tmp_path / "a", 15, keep=1, new_settings=True)
    assert runs.saved_steps(tmp_path / "a") == [6, 15]


def test_a_keeper_that_can_see_nothing_or_has_changed_is_refused(tmp_path):
    def run(keeper, **options):
        quietly(line(callbacks=[keeper]), steps=2, **options)

    with pytest.raises(gt.GradtightError, match="validate function"):
        run(gt.KeepBest("val/x"))
    with pytest.raises(gt.GradtightError, match="gave val/y"):
        run(gt.KeepBest("val/x"), validate=lambda: {"y": 1})
    with pytest.raises(gt.GradtightError, match="opposite modes"):
        quietly(line(callbacks=[gt.KeepBest("val/x"), gt.KeepBest("val/x", "max")]), steps=2, validate=dict)
    values = iter([1, 2])
    run(keeper := gt.KeepBest("val/x", "max"), validate=lambda: {"x": next(values)}, out=tmp_path)
    assert (keeper.step, keeper.value) == (2, 2)
    with pytest.raises(gt.GradtightError, match="KeepBest of val/x"):
        run(gt.KeepBest("val/x"), validate=dict, out=tmp_path)


def _on_a_rank(folder):
    _stop_and_go_on(folder / "stop", "ddp", [("batch_end", 7), ("epoch_end", 10)])
    _best_survives(folder / "best", "fsdp", [7])
    with pytest.raises(gt.GradtightError, match="different steps"):
        quietly(gan("ddp"), batches(3 + rank()), epochs=1)
    sound = {"sound": gt.Audio(torch.zeros(8), 8000)} if rank() else {}
    fit(gan("ddp"), folder / "sound", None, epochs=1, validate=lambda: sound)
    assert (folder / "sound" / "samples" / "step-0000005-sound.wav").exists()


def test_ranks_stop_and_keep_the_best_together(tmp_path):
    on_ranks(2, _on_a_rank, tmp_path)
