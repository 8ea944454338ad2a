"""Walk the ranks of two runs step by step, and pair them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, zip_longest

from gradtight.diff.compare.notes import Notes
from gradtight.diff.compare.pair import Memory, Pair, match_parameters
from gradtight.diff.format.steps import HIDDEN_STEPS, MISSED_CALL, Buffer, RecordedStep
from gradtight.diff.format.trace import Stream

# Enough steps to have met the optimizers that take turns from the start.
OPENING_STEPS = 16


class Lockstep:
    """Two groups of processes. A rank meets the same rank or, if the other run has none, one that it has."""

    def __init__(self, a: list[Stream], b: list[Stream], rtol: float, notes: Notes) -> None:
        self._jobs = {"a": a, "b": b}
        self._rtol = rtol
        self._notes = notes
        self._pooled = a[0].world_size != b[0].world_size
        ranks = [{stream.rank for stream in job} for job in (a, b)]
        optimizers = {
            run: {step.layout.name for step in islice(job[0].steps(), OPENING_STEPS)} for run, job in self._jobs.items()
        }
        self._memories = {rank: Memory(optimizers) for rank in sorted(ranks[0] | ranks[1])}

    def __iter__(self) -> Iterator[dict[int, Pair]]:
        """For each step that both runs have, its pairs by rank."""
        a, b = (zip_longest(*(stream.steps() for stream in job)) for job in self._jobs.values())
        for index, (ours, theirs) in enumerate(zip(a, b, strict=False)):
            steps = {"a": self._by_rank("a", ours), "b": self._by_rank("b", theirs)}
            pairs = {rank: pair for rank in self._memories if (pair := self._pair(index, rank, steps))}
            if not pairs:
                return
            yield pairs

    def _by_rank(self, run: str, steps: tuple[RecordedStep | None, ...]) -> dict[int, RecordedStep]:
        found = {stream.rank: step for stream, step in zip(self._jobs[run], steps, strict=True) if step}
        for step in found.values():
            for sentence in step.unchecked:
                tell = self._notes.withhold if sentence.startswith((HIDDEN_STEPS, MISSED_CALL)) else self._notes.add
                tell(f"in {run}, {sentence}")
        if not self._pooled:
            return found
        inputs = [given for step in found.values() for given in step.inputs]
        # Replicas step on the mean of their gradients, which is that of the mean of their losses.
        by_call = zip(*(step.backwards for step in found.values()), strict=False)
        means = [calls[0]._replace(loss=sum(call.loss for call in calls) / len(calls)) for calls in by_call]
        return {rank: replace(step, inputs=inputs, backwards=means) for rank, step in found.items()}

    def _pair(self, index: int, rank: int, steps: dict[str, dict[int, RecordedStep]]) -> Pair | None:
        memory = self._memories[rank]
        sides = []
        for run, job in self._jobs.items():
            step = steps[run].get(self.partner(run, rank))
            if step is None:
                return None
            sides.append(memory.side(run, step, job[0].world_size, list(steps[run].values())))
        a, b = sides
        return Pair(index, a, b, match_parameters(a, b), self._rtol, self._notes.add, memory)

    def partner(self, run: str, rank: int) -> int:
        return rank % self._jobs[run][0].world_size

    def last_buffers(self, rank: int, limit: int | None) -> dict[str, list[Buffer]]:
        """What changed after the last step, unless the comparison is to end with or before that step."""
        return {
            run: stream.last_buffers
            for run, job in self._jobs.items()
            for stream in job
            if stream.rank == self.partner(run, rank) and (limit is None or stream.length < limit)
        }

    def first_end(self) -> tuple[int, int, str] | None:
        """The step at which one run has ended on some rank and the other goes on, that rank, and that run."""
        lengths = {run: {stream.rank: stream.length for stream in job} for run, job in self._jobs.items()}
        ends = []
        for rank in self._memories:
            a, b = (lengths[run].get(self.partner(run, rank)) for run in "ab")
            if a is not None and b is not None and a != b:
                ends.append((min(a, b), rank, "a" if a < b else "b"))
        return min(ends, default=None)
