"""Room on disk for data that can be decoded only from its start, and is needed in any order."""

import tempfile
import threading
import weakref
from collections.abc import Iterable

from gradtight import GradtightError


class Spool:
    """A nameless temporary file, which threads may share."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as this object
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self.size = 0

    def append(self, chunks: Iterable[bytes]) -> int:
        """Store the chunks one after another, and return the offset of the first."""
        with self._lock:
            offset = self._file.seek(self.size)
            for chunk in chunks:
                try:
                    self.size += self._file.write(chunk)
                    self._file.flush()
                except OSError as error:
                    raise GradtightError(
                        f"the data cannot be unpacked into {tempfile.gettempdir()} ({error.strerror}): "
                        "set TMPDIR to a folder with more room."
                    ) from None
            return offset

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)
