"""What the recipes' commands say when something outside the program is wrong."""

import argparse
import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gradtight.errors import GradtightError, GradtightWarning

_EXTRA_MODULES = ("matplotlib", "PIL", "soundfile", "soxr")
_MOST_PATH_PARTS = 200  # making a folder recurses once for each
# Torch reports both as a RuntimeError: the first on a CPU, the second on an accelerator.
_NO_MEMORY = ("can't allocate memory", "out of memory")


def path_argument(text: str) -> Path:
    """The shell leaves the ~ of `--out=~/run` alone."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - pathlib's raises for a name such as ~draft.wav
    if len(path.parts) > _MOST_PATH_PARTS:
        raise argparse.ArgumentTypeError(f"the path is past the limit of {_MOST_PATH_PARTS} nested folders")
    return path


@contextmanager
def plain_messages() -> Iterator[None]:
    """No traceback for a missing extra, a failing disk, full memory or Ctrl-C, and one line for each warning."""
    usual = warnings.formatwarning

    def one_line(
        message: Warning | str, category: type[Warning], filename: str, lineno: int, line: str | None = None
    ) -> str:
        if issubclass(category, GradtightWarning):
            return f"gradtight: warning: {message}\n"
        return usual(message, category, filename, lineno, line)

    warnings.formatwarning = one_line
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRA_MODULES:
            raise
        raise GradtightError(
            f"the recipes need {package}, from the extra gradtight[recipes]: "
            'run `pip install ".[recipes]"` in a clone of gradtight.'
        ) from None
    except OSError as error:
        raise GradtightError(f"{error.filename}: {error.strerror}." if error.filename else str(error)) from None
    except GradtightError as error:
        raise GradtightError(str(error).replace("new_settings=True", "--new-settings")) from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(words in str(error) for words in _NO_MEMORY):
            raise
        raise GradtightError(
            "there is not enough memory: raise --microbatches, or choose a smaller --batch-size or model."
        ) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    finally:
        warnings.formatwarning = usual
