"""Writing a file so that a reader, or a crash, finds the old one or the new one and never a part."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# What SMB, FUSE and virtual machines' shared folders answer when they have no such thing as a flush.
_CANNOT_FLUSH = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


@contextmanager
def replacing(path: Path, *, follows_link: bool = True) -> Iterator[Path]:
    """A place to write, with the same name, which becomes `path` if the block ends without an error.

    Missing folders are made, and a file that is replaced keeps its permissions. A link that the user has named is
    followed. One in a run's folder may lead to another run's file, so there the link itself is to be replaced.
    """
    target = path.resolve() if follows_link else path
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".gradtight-", dir=target.parent) as folder:
        partial = Path(folder, path.name)
        yield partial
        flush(partial)
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)


def flush(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_FLUSH:
            raise
    finally:
        os.close(descriptor)
