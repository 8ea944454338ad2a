"""Replacing an attribute for a while."""

_INHERITED = object()


class Patch:
    """`owner.name` is `value` inside a `with` block, or from `apply` to `remove`. Both can be repeated.

    Where another library has wrapped the value since, `remove` keeps that wrapper, so the value must be harmless
    once its work is done. A property of an instance cannot be patched.
    """

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._owner, self._name, self._value = owner, name, value
        self._original = self._current()

    def apply(self) -> None:
        if self._current() is self._original:
            setattr(self._owner, self._name, self._value)

    def remove(self) -> None:
        if self._current() is not self._value:
            return
        if self._original is _INHERITED:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._original)

    def switch(self, on: bool) -> None:
        if on:
            self.apply()
        else:
            self.remove()

    def __enter__(self) -> None:
        self.apply()

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _current(self) -> object:
        if not hasattr(self._owner, "__dict__"):  # such as a closure's cell
            return getattr(self._owner, self._name)
        # `getattr` would bind a classmethod anew each time, and cannot tell what is inherited.
        return vars(self._owner).get(self._name, _INHERITED)
