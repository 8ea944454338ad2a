"""The audit in each process of a launched program. It leaves a file for `merge` to read."""

import json
import traceback
from pathlib import Path

import torch

from gradtight.atomic import replacing
from gradtight.audit.auditor import Auditor
from gradtight.launch.process import Process
from gradtight.probe.sites import author_of, call_site

# A process that is killed, as when another rank fails, has no chance to finish. So it saves at this step, which is
# the first at which the rules have a pattern to judge, and at each doubling.
_FIRST_SAVE = 4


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
        if steps >= _FIRST_SAVE and steps.bit_count() == 1:
            self._save(None, complete=False)

    def _save(self, error: BaseException | None, complete: bool) -> None:
        observer = self._auditor.observer
        waiting = [] if complete else observer.yet_to_step()
        report, states = self._auditor.partial_report(error, complete)
        if not (observer.steps or self._auditor.ledger.history.losses or states or error or waiting or report.withheld):
            return
        if error is not None and not _raised_by_autograd(error):
            report.failure = _without_message(error)
        content = {"report": report.to_dict(), "waiting": waiting, "rank": self._process.rank, "states": states}
        with replacing(self._process.output) as partial:
            partial.write_text(json.dumps(content), encoding="utf-8")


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
