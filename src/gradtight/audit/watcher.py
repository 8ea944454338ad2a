"""The audit in each process of a launched program. It leaves a file for `merge` to read."""

import json
import traceback
from dataclasses import asdict
from pathlib import Path

import torch

from gradtight.audit.auditor import Auditor
from gradtight.audit.places import locate
from gradtight.audit.rules.rank_drift import Replica
from gradtight.launch.process import Process
from gradtight.probe.sites import author_of, call_site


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
        waiting = [] if complete else observer.yet_to_step()
        if not (observer.steps or self._auditor.ledger.history.losses or error or waiting or observer.failures()):
            return
        report = self._auditor.report(error, complete)
        if error is not None and not _raised_by_autograd(error):
            report.failure = _without_message(error)
        content = {
            "report": report.to_dict(),
            "waiting": waiting,
            "rank": self._process.rank,
            "job": self._auditor.replicas.job,
            "replicas": [asdict(replica) for replica in self._replicas()],
        }
        partial = self._process.output.with_suffix(".partial")
        partial.write_text(json.dumps(content), encoding="utf-8")
        partial.replace(self._process.output)

    def _replicas(self) -> list[Replica]:
        history = self._auditor.ledger.history
        found = []
        for opt, samples in self._auditor.replicas.samples.items():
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


def _without_message(error: BaseException) -> str:
    """A message may quote a token, a URL or a command line, and CI masks those in its log but not in a report."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if author_of(frame.filename) == "user"]
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return type(error).__name__ + place


def _raised_by_autograd(error: BaseException) -> bool:
    """Its messages speak of tensors alone, and are what a finding explains."""
    frames = traceback.extract_tb(error.__traceback__)
    return bool(frames) and Path(frames[-1].filename).is_relative_to(Path(torch.autograd.__file__).parent)


def start(process: Process) -> _Watcher:
    return _Watcher(process)
