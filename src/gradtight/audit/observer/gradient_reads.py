"""What the program is about to do with a `.grad` that it has just fetched."""

import dis
from enum import Enum
from itertools import islice
from types import CodeType, FrameType

_ALIASES = frozenset({"data", "detach"})
_METADATA = frozenset({"shape", "dtype", "device", "is_sparse", "layout", "grad_fn", "requires_grad", "size"})
_KEPT = 10_000
# Instructions: enough to get past `.data.detach()` to the use.
_LOOKAHEAD = 6


class GradientUse(Enum):
    TEST = "asks whether there is one, or what kind"
    WIPE = "clears it"
    CLAMP = "clips it by value"
    READ = "may do anything"


_METHODS = {
    **dict.fromkeys(("zero_", "fill_", "detach_", "requires_grad_"), GradientUse.WIPE),
    **dict.fromkeys(("clamp_", "clip_"), GradientUse.CLAMP),
}

# Hashing a code object is slow, so the key has its id and the value keeps it alive.
_known: dict[tuple[int, int], tuple[GradientUse, CodeType]] = {}


def gradient_use(frame: FrameType) -> GradientUse:
    """Clearing by hand fetches `.grad` too, and must not pass for a use of the gradient."""
    key = id(frame.f_code), frame.f_lasti
    if key not in _known:
        if len(_known) >= _KEPT:
            _known.clear()
        _known[key] = _classify(frame.f_code, frame.f_lasti), frame.f_code
    return _known[key][0]


def _classify(code: CodeType, offset: int) -> GradientUse:
    later = (i for i in dis.get_instructions(code) if i.offset > offset and i.opname not in ("EXTENDED_ARG", "PRECALL"))
    following = list(islice(later, _LOOKAHEAD))
    while following and _attribute(following[0]) in _ALIASES:
        del following[: 2 if _attribute(following[0]) == "detach" else 1]
    if not following:
        return GradientUse.READ
    first, name = following[0], _attribute(following[0])
    is_none = first.opname == "LOAD_CONST" and first.argval is None and any(i.opname == "IS_OP" for i in following[1:2])
    if is_none or first.opname.endswith("_NONE") or name in _METADATA:
        return GradientUse.TEST
    return _METHODS.get(name or "", GradientUse.READ)


def _attribute(instruction: dis.Instruction) -> str | None:
    return str(instruction.argval) if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
