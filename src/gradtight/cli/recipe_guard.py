"""What the recipes' commands say when something outside the program is wrong."""

import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from gradtight.errors import GradtightError, GradtightWarning

_EXTRA_MODULES = ("matplotlib", "PIL", "soundfile", "soxr")


@contextmanager
def plain_messages() -> Iterator[None]:
    """No traceback for a missing extra, a failing disk or Ctrl-C, and one line for each of our warnings."""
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
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    finally:
        warnings.formatwarning = usual
