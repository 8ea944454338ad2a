"""When to look closely: at first, after anything new, and now and then. It counts in backward passes."""

FIRST = 48
AFTER_NEWS = 16
ROUTINE = 8
ROUTINE_EVERY = 400
# A program in which something is always new, such as an optimizer for each sample, must still run fast.
_FREE_OF_CHARGE = 400
_LARGEST_SHARE = 0.1


class Attention:
    def __init__(self) -> None:
        self.passes = 0
        self.close_passes = 0
        self._until = FIRST

    @property
    def close(self) -> bool:
        return self.passes < self._until

    def count(self) -> None:
        self.close_passes += self.close
        self.passes += 1
        if self.passes >= self._until + ROUTINE_EVERY:
            self._until = self.passes + ROUTINE

    def news(self) -> None:
        if self.close_passes < _FREE_OF_CHARGE + _LARGEST_SHARE * self.passes:
            self._until = max(self._until, self.passes + AFTER_NEWS)
