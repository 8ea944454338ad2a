"""Tell the ledger a run as events, and read what the rules make of it. No torch is involved."""

from functools import cache

from gradtight.audit import events as e
from gradtight.audit.judge import Judge
from gradtight.audit.ledger.ledger import Ledger
from gradtight.audit.record import Report
from gradtight.probe.sites import Line, Site


@cache
def at(line):
    return Site((Line("train.py", line, True),))


def network(name, **facts):
    return frozenset(e.Param(f"{name}.{part}", (4, 4), **facts) for part in ("weight", "bias"))


def optimizer(name, *networks):
    opt = e.Opt(name, made=at(1), params=[param for params in networks for param in params])
    for param in opt.params:
        param.owners |= {opt}
    return opt


def two_players():
    gen, disc = network("gen"), network("disc")
    return gen, disc, optimizer("opt_g", gen), optimizer("opt_d", disc)


class Story:
    def __init__(self):
        self.ledger = Ledger()
        self.judge = Judge(self.ledger)
        self.tell = self.ledger.record

    def backward(self, line, written, scale=1.0, failed=False, **graph):
        seen = e.GraphSummary(**{"reached": written, "traced": True, **graph})
        self.tell(e.Backward(at(line), written, frozenset({scale}), graph=seen, failed=failed))

    def step(self, line, opt, **facts):
        self.tell(e.OptimizerStep(opt, at(line), **{"trainable": frozenset(opt.params), "traced": True, **facts}))

    def clear(self, line, opt):
        self.tell(e.Clear(frozenset(opt.params), at(line)))

    def update(self, line, opt, written=None, **graph):
        """Clear, backward and step, on three lines from this one."""
        self.clear(line, opt)
        self.backward(line + 1, frozenset(opt.params) if written is None else written, **graph)
        self.step(line + 2, opt)

    def forward(self, line, params):
        self.tell(e.Forward(dict.fromkeys(params, at(line)), params, at(line)))

    def faults(self, complete=True):
        self.ledger.history.complete = complete
        report = Report()
        faults = self.judge.faults(report)
        assert not report.unchecked
        return faults

    def verdicts(self, complete=True):
        """Each fault's rule, severity and first line."""
        return [
            (fault.rule, fault.severity, next(call.site.line.number for call in fault.locations if call.site))
            for fault in self.faults(complete)
        ]
