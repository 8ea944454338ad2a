"""metrics.jsonl, which holds a row of metrics on each line."""

import json
import math
import os
import shutil
import warnings
from itertools import count
from pathlib import Path

from gradtight.atomic import flush
from gradtight.errors import GradtightError, GradtightWarning
from gradtight.training.fit.metrics import Row

# Room for some hundred thousand names.
_LONGEST_ROW = 2**24


class MetricsFile:
    """Whole rows only. Those that a full disk refuses are kept, and written with the next."""

    def __init__(self, out: Path) -> None:
        self.path = out / "metrics.jsonl"
        self._unwritten = b""
        self._size = 0

    def has_rows(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def start_afresh(self) -> None:
        """Rows without a checkpoint cannot be continued, but may be all that is left of a run."""
        if self.has_rows():
            self.path.replace(self._unused_name())
        self.path.touch()

    def keep_a_copy(self) -> None:
        if self.has_rows():
            shutil.copyfile(self.path, self._unused_name())

    def go_back_to(self, step: int) -> Row:
        """Drop the rows that will be made again, and a row cut off by a kill. Gives the last that stays."""
        last = self.last_row_until(step)
        os.truncate(self.path, self._size)
        return last

    def last_row_until(self, step: int) -> Row:
        last: Row = {"step": step}
        self.path.touch()
        with self.path.open("rb") as file:
            while line := file.readline(_LONGEST_ROW):
                row = _parse(line, self.path)
                if row is not None and row["step"] > step:
                    break
                if line.endswith(b"\n"):
                    self._size += len(line)
                    if row:  # A closing validation may have a second row of its step.
                        last = last | row if row["step"] == last["step"] else row
        return {name: math.nan if value is None else value for name, value in last.items()}

    def append(self, row: Row) -> None:
        # JSON has no NaN or infinity.
        finite = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self._unwritten += json.dumps(finite).encode() + b"\n"
        try:
            self.flush(to_disk=False)
        except OSError as error:
            message = f"Cannot write {self.path}: {error.strerror}. Its rows are kept until there is room."
            warnings.warn(message, GradtightWarning, stacklevel=2)

    def flush(self, *, to_disk: bool = True) -> None:
        with self.path.open("ab") as file:
            file.truncate(min(self._size, file.tell()))  # What a failed write left.
            file.write(self._unwritten)
        if to_disk:
            flush(self.path)
        self._size += len(self._unwritten)
        self._unwritten = b""

    def _unused_name(self) -> Path:
        names = (f".previous-{number}.jsonl" if number > 1 else ".previous.jsonl" for number in count(1))
        return next(path for name in names if not (path := self.path.with_suffix(name)).exists())


def _parse(line: bytes, path: Path) -> Row | None:
    if len(line) == _LONGEST_ROW:
        raise GradtightError(f"{path} has a line of over {_LONGEST_ROW >> 20} MB, which is no row. Move it away.")
    try:
        row = json.loads(line)
    except RecursionError:
        raise GradtightError(f"{path} has a line that is nested too deeply to be a row. Move it away.") from None
    except ValueError:
        return None
    return row if line.endswith(b"\n") and isinstance(row, dict) and type(row.get("step")) is int else None
