"""Run a case and judge its report.

A case is a function that trains and returns its networks. One that takes `fault` is a pair: faulty when that is
true, with `# expect: RULE` on each line that a report may point at (`a|b` where two rules fit), and correct when it
is false. The labels are model-made, so a fault must also end with other weights than its fix.
"""

import ast
import inspect
import random
import re
import textwrap

import torch
from torch.distributed.tensor import DTensor

import gradtight as gt

LOCATIONS_READ = 4
_CRASHED = "crashed"


def cases_of(module):
    functions = inspect.getmembers(module, inspect.isfunction)
    return [f for name, f in functions if f.__module__ == module.__name__ and not name.startswith("_")]


def is_pair(case):
    return "fault" in inspect.signature(case).parameters


def weights_after(case, *arguments):
    torch.manual_seed(0)
    random.seed(0)
    try:
        trained = case(*arguments)
    except RuntimeError as error:
        if arguments == (True,) and "modified by an inplace operation" in str(error):
            return _CRASHED
        raise
    parts = trained if isinstance(trained, tuple | list) else [trained]
    tensors = [t for part in parts for t in ([part] if torch.is_tensor(part) else part.parameters())]
    tensors = [t.to_local() if isinstance(t, DTensor) else t for t in tensors]
    return [t.detach().double().numpy().tobytes() for t in tensors]


def audited(case, *arguments):
    with gt.audit() as report:
        weights = weights_after(case, *arguments)
    return weights, report


def expectation(case):
    """The rules that fit, and the lines of every statement that is marked."""
    lines, first = inspect.getsourcelines(case)
    marks = {i: found[1] for i, line in enumerate(lines, 1) if (found := re.search(r"# expect: (\S+)", line))}
    marked = set(marks)
    for node in ast.walk(ast.parse(textwrap.dedent("".join(lines)))):
        if isinstance(node, ast.stmt) and not hasattr(node, "body"):
            span = set(range(node.lineno, node.end_lineno + 1))
            marked |= span if span & marks.keys() else set()
    return next(iter(marks.values())).split("|"), {first + i - 1 for i in marked}


def check_silent(report):
    assert not report.problems, f"false alarm\n{report}"
    assert report.steps, f"no step was seen\n{report}"
    check_probes(report)


def check_probes(report):
    assert not [entry for entry in report.unchecked if "failed" in entry], f"a probe failed\n{report}"


def check_found(report, rules, file, lines):
    hits = [finding for finding in report.problems if finding.rule in rules]
    assert hits, f"missed {'|'.join(rules)}\n{report}"
    places = [place for finding in hits for place in finding.locations[:LOCATIONS_READ]]
    assert any(file.endswith(p.file) and p.line in lines for p in places), f"away from lines {sorted(lines)}\n{report}"
    check_probes(report)


def check_correct(case):
    arguments = (False,) if is_pair(case) else ()
    weights, report = audited(case, *arguments)
    assert weights == weights_after(case, *arguments), "the audit changed the result"
    check_silent(report)
    return report


def check_faulty(case):
    weights, report = audited(case, True)
    assert weights == weights_after(case, True), "the audit changed the result"
    assert weights != weights_after(case, False), "mislabelled: the fault changes nothing"
    rules, lines = expectation(case)
    check_found(report, rules, case.__code__.co_filename, lines)
    return report
