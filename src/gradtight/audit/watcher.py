"""The audit in each process of a launched program. It leaves a file for `merge` to read."""

import json
from dataclasses import asdict

from gradtight.audit.auditor import Auditor
from gradtight.audit.places import locate
from gradtight.audit.rules.rank_drift import Replica
from gradtight.probe.process import Process
from gradtight.probe.sites import call_site


class _Watcher:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._auditor = Auditor(self._stepped)

    def finish(self, error: BaseException | None) -> None:
        self._auditor.observer.close()
        # A program that is stopped, by `--steps` or by a signal, still has its own lines on the stack.
        self._save(error, complete=not call_site().lines)

    def abandon(self) -> None:
        self._auditor.observer.close()

    def _stepped(self) -> None:
        self._process.count_step()
        steps = self._auditor.observer.steps
        # A process that is killed, as when another rank fails, has no chance to finish.
        if steps >= 4 and steps.bit_count() == 1:
            self._save(None, complete=False)

    def _save(self, error: BaseException | None, complete: bool) -> None:
        observer = self._auditor.observer
        if not (observer.steps or self._auditor.ledger.history.losses or error):
            return
        content = {
            "report": self._auditor.report(error, complete).to_dict(),
            "rank": self._process.rank,
            "job": observer.replicas.job,
            "replicas": [asdict(replica) for replica in self._replicas()],
        }
        partial = self._process.output.with_suffix(".partial")
        partial.write_text(json.dumps(content), encoding="utf-8")
        partial.replace(self._process.output)

    def _replicas(self) -> list[Replica]:
        history = self._auditor.ledger.history
        found = []
        for opt, samples in self._auditor.observer.replicas.samples.items():
            losses = [loss for loss in history.losses.values() if opt in loss.used or opt in loss.read]
            found.append(
                Replica(
                    self._process.rank,
                    opt.name,
                    [param.name for param in opt.params],
                    locate(samples.site, "step", "steps on each rank"),
                    locate(losses[-1].site, "backward") if losses else None,
                    [locate(param.made, "definition", "makes them") if param.made else None for param in opt.params],
                    samples.groups,
                    samples.constant,
                    {str(step): values for step, values in samples.gradients.items()},
                    {str(step): values for step, values in samples.weights.items()},
                )
            )
        return found


def start(process: Process) -> _Watcher:
    return _Watcher(process)
