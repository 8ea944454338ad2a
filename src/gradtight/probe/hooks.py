"""Putting code around torch's functions so that it cannot disturb them, and taking it away again."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

T = TypeVar("T")
After = Callable[[Any, Any, BaseException | None], object]

# Private: the public `torch.compiler.disable` imports the compiler, which takes seconds, and breaks graphs.
_frames = torch._C._dynamo.eval_frame
_set_compiler = _frames.set_eval_frame
# Private: the only way to use tensors unseen by function modes and tensor subclasses.
_Unseen = torch._C.DisableTorchFunction


def uncompiled(function: Callable[..., T]) -> Callable[..., T]:
    """Keep `torch.compile` from starting a graph in this function, where it is called after a graph break."""
    skip = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
    _frames.set_code_exec_strategy(function.__code__, skip)
    return function


class Hooks(ExitStack):
    """A set of patches that `close` undoes. An error in their code goes to `failed`, never to the program."""

    def __init__(self, failed: Callable[[Exception], object]) -> None:
        super().__init__()
        self.failed = failed
        self.open = True
        self.callback(setattr, self, "open", False)

    @uncompiled
    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T | None:
        """Call a probe's code out of sight of the compiler and of function modes."""
        compiler = _set_compiler(None)
        try:
            if self.open and not is_compiling():
                with _Unseen():
                    return function(*args, **kwargs)
        except Exception as error:
            self.failed(error)
        finally:
            _set_compiler(compiler)
        return None

    def replace(self, owner: object, name: str, value: object) -> None:
        inherited = isinstance(owner, type) and name not in vars(owner)
        original = getattr(owner, name)

        def undo() -> None:
            # Where another library has wrapped the patch since, it stays, and does nothing once closed.
            if getattr(owner, name) is not value:
                return
            if inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        setattr(owner, name, value)
        self.callback(undo)

    def around(self, owner: object, name: str, before: Callable[..., Any], after: After | None = None) -> None:
        """Call `before(*arguments)` ahead of `owner.name`, and `after(token, result, error)` behind it.

        The token is what `before` returned; if that is None, `after` is left out.
        """
        self.replace(owner, name, self.wrap(getattr(owner, name), before, after))

    def wrap(
        self, original: Callable[..., T], before: Callable[..., Any], after: After | None = None
    ) -> Callable[..., T]:
        @wraps(original)
        @uncompiled
        def watched(*args: Any, **kwargs: Any) -> T:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            token = self.run(before, *args, **kwargs)
            if token is None or after is None:
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                self.run(after, token, None, error)
                raise
            self.run(after, token, result, None)
            return result

        return watched
