"""Records to write reports from: a real audit, and made-up ones of any size with awkward text."""

import random
import runpy
from functools import cache
from pathlib import Path

import gradtight as gt
from gradtight.audit.record import SEVERITIES, EventSeen, Finding, Location, LossSeen, OptimizerSeen, Report
from gradtight.audit.rules import NAMES
from gradtight.diff.compare import comparison

ROOT = Path(__file__).parents[2]
MARKUP = """</title></text></svg><img src="x"><b title='{{ 7*7 }}'>&amp;$x$\x1b\u202e"""
KINDS = ("forward", "backward", "unscale", "clip", "step", "skipped step", "clear", "scheduler")


@cache
def leaking_gan():
    with gt.audit() as report:
        runpy.run_path(str(ROOT / "examples" / "leaking_gan.py"))
    return report


def made_up(seed, optimizers=6, losses=8, text=""):
    """A report with `text` in every string that comes from the program."""
    chance = random.Random(seed)
    names = [f"opt_{index}{text}" for index in range(optimizers)]
    ids = [f"loss-{index}" for index in range(losses)]
    parameters = [f"net{text}.{index}.weight" for index in range(1000)]

    def place(role):
        return Location(f"train{text}.py", chance.randrange(9), role, f"note{text}", f"source{text}")

    def some(choices):
        return chance.sample(choices, min(len(choices), chance.randrange(4)))

    def optimizer(name):
        norms = [(step, chance.choice([0.0, None, 10 ** chance.uniform(-30, 30)])) for step in range(seed % 5 * 9)]
        return OptimizerSeen(name, f"Adam{text}", [f"net_of_{name}.*"], 1000, 10**9, 10**6, 0, norms)

    def loss(key):
        reaches = some(names)
        feeds, order = dict.fromkeys(some(reaches), 999), list(zip(some(names), reaches, strict=False))
        return LossSeen(key, f"{key}{text}", place("backward"), 1000, reaches, feeds, some(reaches), order)

    def finding(rule):
        severity, places = chance.choice(SEVERITIES), [place(role) for role in some(KINDS)]
        blamed = chance.choice([None, "gone", *names]), parameters, chance.choice([None, *ids])
        return Finding(rule, severity, f"message{text}", f"fix{text}", places, 3, *blamed)

    def event(kind):
        return EventSeen(kind, chance.choice([None, place(kind)]), some(names), chance.choice([None, *ids]))

    findings = [finding(rule) for rule in chance.sample(NAMES, 6)]
    seen = list(map(optimizer, names)), list(map(loss, ids)), [event(kind) for kind in chance.choices(KINDS, k=20)]
    return Report(24, findings, [f"unchecked{text}"], f"failure{text}", 0, *seen)


def made_up_diff(text="", rows=128, layers=64):
    chance = random.Random(0)
    grid = [[chance.choice([None, 0.0, 2.0, 10 ** chance.uniform(-9, 0)]) for _ in range(layers)] for _ in range(rows)]
    names = [f"layer{text}.{index}" for index in range(layers)]
    table = comparison.GapTable([8 * row for row in range(rows)], names, grid, grid)
    places = [comparison.RunLocation(run, f"train{text}.py", 3, f"source{text}", f"step{text}") for run in "ab"]
    first = comparison.Difference(9, "gradient", f"opt{text}", f"one{text}; two{text}", None, names, locations=places)
    return comparison.Comparison(0, {"a": 1024, "b": 1024, "compared": 1024}, first, [(9, 0.1)], table, [f"rest{text}"])
