"""metrics.jsonl."""

import json
import math
import os
import warnings
from pathlib import Path
from typing import Any

from gradtight.errors import GradtightWarning

Row = dict[str, Any]


class MetricsLog:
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
            self.path.replace(self.path.with_suffix(".previous.jsonl"))
        self.path.touch()

    def go_back_to(self, step: int) -> Row:
        """Drop the rows that will be made again, and a row cut off by a kill. Gives the last that stays."""
        last: Row = {"step": step}
        self.path.touch()
        with self.path.open("r+b") as file:
            for line in file:
                row = _parse(line)
                if row is not None and row["step"] > step:
                    break
                if line.endswith(b"\n"):
                    self._size += len(line)
                    last = row or last
            file.truncate(self._size)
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
            file.flush()
            if to_disk:
                os.fsync(file.fileno())
        self._size += len(self._unwritten)
        self._unwritten = b""


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if line.endswith(b"\n") and isinstance(row, dict) and type(row.get("step")) is int else None
