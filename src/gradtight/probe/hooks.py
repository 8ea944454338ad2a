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


class Patch:
    """Where another library has wrapped it since, it stays, and does nothing once its hooks are closed."""

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._owner, self._name, self._value = owner, name, value
        self._original = getattr(owner, name)
        self._inherited = isinstance(owner, type) and name not in vars(owner)

    def switch(self, on: bool) -> None:
        current = getattr(self._owner, self._name)
        if on and current is self._original:
            setattr(self._owner, self._name, self._value)
        elif not on and current is self._value:
            if self._inherited:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._original)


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

    def replace(self, owner: object, name: str, value: object) -> Patch:
        patch = Patch(owner, name, value)
        patch.switch(on=True)
        self.callback(patch.switch, on=False)
        return patch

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
