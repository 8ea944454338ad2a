"""SIGKILL at seeded moments, counted in calls and file operations so that they do not depend on a clock."""

import itertools
import os
import random
import signal
import sys

import pytest

from gradtight.training.distributed.world import rank
from tests.ranks import on_ranks, outcomes_on_ranks
from tests.training.runs import assert_same, everything, fit, gan, hook, no_warnings, saved_steps

STEPS = 22


def die_after(count):
    counter = itertools.count()

    def tick(*_):
        if next(counter) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    return tick


def arm(out, kind, count):
    tick = die_after(count)
    if kind == "step":
        sys.setprofile(tick)
        return

    def on_file_operation(event, arguments):
        if not is_saving(out, event, arguments):
            return
        if kind == "half a save" and event == "open" and "rank-" in str(arguments[0]):
            tick()  # A rank's files are opened only while their folder is half written.
        elif kind == "save":
            tick()

    sys.addaudithook(on_file_operation)


def is_saving(out, event, arguments):
    return event == "os.remove" or (event.startswith(("open", "os.")) and str(out) in str(arguments))


def life(wrap, out, kill=None):
    """`kill` is the victim's rank, the step from which to count, what to count, and how many."""

    def start(engine, batch):
        if kill and rank() == kill[0] and engine.step_count >= kill[1] and not armed:
            armed.append(arm(out / "checkpoints", *kill[2:]))

    armed = []
    resumes = (out / "checkpoints").exists() and saved_steps(out)
    engine = gan(wrap, callbacks=[hook("batch_start", start)], start=7 if resumes else 0)
    with no_warnings():
        fit(engine, out, STEPS, checkpoint_every=2, keep=2, log_every=3)
    return everything(engine)


@pytest.mark.parametrize(("ranks", "wrap", "trials"), [(1, None, 4), (2, "ddp", 4), (2, "fsdp", 1)])
def test_a_killed_run_ends_where_an_undisturbed_one_does(tmp_path, ranks, wrap, trials):
    expected = on_ranks(ranks, life, wrap, tmp_path / "calm")
    chance, cut_saves = random.Random(ranks), 0
    for trial in range(trials):
        out = tmp_path / str(trial)
        for turn, step in enumerate(sorted(chance.sample(range(STEPS - 6), 5))):
            victim = chance.randrange(ranks)
            moment = chance.choice([("step", chance.randrange(2000)), ("save", chance.randrange(8 if victim else 32))])
            if turn == trial:  # Rank 0, as it would tidy up after another rank's death.
                victim, moment = 0, ("half a save", chance.randrange(5))
            outcomes = outcomes_on_ranks(ranks, life, wrap, out, (victim, step, *moment))
            assert outcomes.pop(victim).exit_code == -signal.SIGKILL
            assert all("lost contact with another rank" in outcome.error for outcome in outcomes)
            cut_saves += any((out / "checkpoints").glob(".[pd]*"))  # Half written, or half deleted.
        assert_same(on_ranks(ranks, life, wrap, out), expected)
        assert (out / "metrics.jsonl").read_text() == (tmp_path / "calm" / "metrics.jsonl").read_text()
        assert saved_steps(out) == [STEPS - 2, STEPS]
    assert cut_saves >= trials  # Or the moments would miss what they are meant to hit.
