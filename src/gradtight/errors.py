"""The one exception and the one warning that gradtight raises."""


class GradtightError(RuntimeError):
    """A misuse, or something that cannot be done exactly. The message gives the cause and the way out."""


class GradtightWarning(UserWarning):
    """Training goes on, but probably not as intended."""
