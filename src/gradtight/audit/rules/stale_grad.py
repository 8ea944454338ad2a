"""A step uses gradient that an earlier step of the same optimizer has used."""

from collections import defaultdict
from collections.abc import Iterator

from gradtight.audit.events import Opt
from gradtight.audit.faults import Fault, Spot, named, times
from gradtight.audit.ledger.history import History, Mix


def check(history: History) -> Iterator[Fault]:
    found: dict[Opt, list[Mix]] = defaultdict(list)
    for mix in history.mixes.values():
        # Zeros put there by hand can stay for ever, as long as no backward adds to them.
        added_to = set().union(*(params for part, params in mix.params.items() if part.loss and part.state == "fresh"))
        stale = [p for p, params in mix.params.items() if p.state == "stale" and (p.loss or params & added_to)]
        if any(max(mix.shares.get(part, [1])) > 0 for part in stale):
            found[mix.opt].append(mix)
    for opt, mixes in found.items():
        yield _fault(history, opt, mixes)


def _fault(history: History, opt: Opt, mixes: list[Mix]) -> Fault:
    mix = max(mixes, key=lambda mix: mix.count)
    count = sum(mix.count for mix in mixes)
    steps = history.course(opt).steps
    stale = [part for part in mix.params if part.state == "stale"]
    params = {param for part in stale for param in mix.params[part]}
    fresh = [part.loss for part in mix.params if part.state == "fresh" and part.loss]
    loss = min(fresh, key=lambda loss: (len(loss.feeds), loss.site.line.number)) if fresh else stale[0].loss
    share = sum(mix.shares[part][-1] for part in stale if mix.shares.get(part))
    harm = f": {share:.0%} of this gradient, by norm, when last measured" if share and fresh else ""
    everything = params >= history.course(opt).trained
    if fresh and loss:
        when = f"before line {loss.site.line.number}" if loss.count <= steps + 1 else "after each step"
        fix = f"call {opt.name}.zero_grad() {when}"
        backward = Spot(loss.site, "backward", f"adds to what is left in {named(params)}")
    else:
        fix = f"call {opt.name}.zero_grad() after each step, or step only after a backward"
        backward = Spot(loss.site if loss else None, "backward", "did not run again in between")
    return Fault(
        "stale-grad",
        # Once is what a change of stage leaves behind.
        "error" if count > 1 or steps <= 2 else "note",
        f"{opt.name} steps on gradient that it has already used"
        + ("" if everything else f", in {named(params)}")
        + f" {times(count, max(steps, count + 1))}",
        fix,
        [Spot(mix.site, "step", f"used it again{harm}"), backward],
        count,
        opt,
        params,
        loss,
    )
