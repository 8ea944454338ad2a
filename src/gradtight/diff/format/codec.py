"""Steps to bytes and back: a line of JSON, then the fingerprints, in one deflate stream for each process."""

import json
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any, cast
from weakref import WeakKeyDictionary

from gradtight.diff.format.fingerprint import PROJECTIONS, Fingerprint
from gradtight.diff.format.steps import (
    Addend,
    Adjustment,
    Buffer,
    Input,
    ModuleCall,
    OptimizerLayout,
    OutputGradient,
    RandomState,
    RecordedBackward,
    RecordedStep,
    SourceLine,
    Value,
    Zoom,
)

FINGERPRINT = struct.Struct(f"<I{1 + PROJECTIONS}f")
SAMPLE_HASH = struct.Struct("<I")
# Which of a parameter's fingerprints follow. The others are None, or repeat the one before.
NEW_WEIGHTS, HAS_GRADIENT, MOVED = 1, 2, 4
LARGEST_STEP_BYTES = 1 << 26
# A step's JSON has five levels, and a few more where an optimizer's setting is a list of lists.
DEEPEST = 100


class PastLimit(ValueError):
    """No recording makes this."""


class Encoder:
    def __init__(self) -> None:
        self._deflate = zlib.compressobj(wbits=-15)
        # A slot is used again once its optimizer is gone, which bounds what a reader has to remember.
        self._slots: WeakKeyDictionary[OptimizerLayout, tuple[int, list[Fingerprint]]] = WeakKeyDictionary()
        self._described: set[int] = set()

    def encode(self, step: RecordedStep) -> bytes:
        known = step.layout in self._slots
        slot, last = self._slots[step.layout] if known else (self._free_slot(), [])
        self._slots[step.layout] = slot, step.updates
        flags, stored = [], []
        for index, (before, gradient, after) in enumerate(zip(step.weights, step.gradients, step.updates, strict=True)):
            parts = {
                NEW_WEIGHTS: None if known and last[index] is before else before,
                HAS_GRADIENT: gradient,
                MOVED: None if after == before else after,
            }
            flags.append(str(sum(flag for flag, part in parts.items() if part)))
            stored += [_pack(part) for part in parts.values() if part]
        stored += [SAMPLE_HASH.pack(given.sample_hash) + _pack(given.fingerprint) for given in step.inputs]
        header = {
            "slot": slot,
            "layout": None if known else asdict(step.layout),
            "flags": "".join(flags),
            "at": step.at,
            "skipped": step.skipped,
            "inputs": [given[:-2] for given in step.inputs],
            "adjustments": step.adjustments,
            "unchecked": step.unchecked,
            "hyperparameters": step.hyperparameters,
            "backwards": step.backwards,
            "buffers": [self._buffer(buffer) for buffer in step.buffers or []],
            "replayed": step.replayed,
            "random": step.random,
            "zoom": step.zoom and _plain_zoom(step.zoom),
        }
        data = json.dumps(header, separators=(",", ":")).encode() + b"\n" + b"".join(stored)
        return self._deflate.compress(data) + self._deflate.flush(zlib.Z_SYNC_FLUSH)

    def _buffer(self, buffer: Buffer) -> list[Any]:
        if buffer.slot in self._described:
            return plain_buffer(buffer)[:2]
        self._described.add(buffer.slot)
        return plain_buffer(buffer)

    def _free_slot(self) -> int:
        taken = {slot for slot, _ in self._slots.values()}
        return min(set(range(len(taken) + 1)) - taken)


class Decoder:
    def __init__(self) -> None:
        self._inflate = zlib.decompressobj(wbits=-15)
        self._slots: dict[int, tuple[OptimizerLayout, list[Fingerprint]]] = {}
        self._described: dict[int, list[Any]] = {}

    def decode(self, payload: bytes) -> RecordedStep:
        text, _, data = self._inflate.decompress(payload, LARGEST_STEP_BYTES).partition(b"\n")
        if self._inflate.unconsumed_tail:
            raise PastLimit(f"a step is larger than the limit of {LARGEST_STEP_BYTES >> 20} MiB")
        header = load_json(text)
        layout, last = (_layout(header["layout"]), []) if header["layout"] else self._slots[header["slot"]]
        boundary = len(data) - len(header["inputs"]) * (SAMPLE_HASH.size + FINGERPRINT.size)
        stored = _unpack(data[:boundary])
        weights, gradients, updates = [], [], []
        for index, (flags, _shape) in enumerate(zip(map(int, header["flags"]), layout.shapes, strict=True)):
            weights.append(next(stored) if flags & NEW_WEIGHTS else last[index])
            gradients.append(next(stored) if flags & HAS_GRADIENT else None)
            updates.append(next(stored) if flags & MOVED else weights[-1])
        self._slots[header["slot"]] = layout, updates
        return RecordedStep(
            layout=layout,
            at=_line(header["at"]),
            skipped=header["skipped"],
            inputs=list(_inputs(header["inputs"], data[boundary:])),
            backwards=[RecordedBackward(loss, scale, _line(at)) for loss, scale, at in header["backwards"]],
            adjustments=[Adjustment(k, by, n, _line(at)) for k, by, n, at in header["adjustments"]],
            hyperparameters=header["hyperparameters"],
            weights=weights,
            gradients=gradients,
            updates=updates,
            unchecked=[str(sentence) for sentence in header["unchecked"]],
            buffers=[self._buffer(*fields) for fields in header["buffers"]] if "buffers" in header else None,
            random=RandomState(*header["random"]) if header.get("random") else None,
            zoom=_zoom(*header["zoom"]) if header.get("zoom") else None,
            replayed=header.get("replayed", False),
        )

    def _buffer(self, slot: int, packed: str, *description: Any) -> Buffer:
        return buffer_of(slot, packed, *self._described.setdefault(slot, list(description)))


def plain_buffer(buffer: Buffer) -> list[Any]:
    """For JSON, whose further fields an older reader passes over."""
    return [buffer.slot, _pack(buffer.fingerprint).hex(), *buffer[1:-1]]


def buffer_of(slot: int, packed: str, name: str, kind: str, shape: list[int], is_parameter: bool) -> Buffer:
    return Buffer(slot, name, kind, tuple(shape), is_parameter, _from_hex(packed))


def _plain_zoom(zoom: Zoom) -> list[Any]:
    calls = [
        [*call[:-3], *([[shape, _pack(fingerprint).hex()] for shape, fingerprint in values] for values in call[-3:])]
        for call in zoom.calls
    ]
    return [calls, [[call, place, _pack(found).hex()] for call, place, found in zoom.gradients], zoom.addends]


def _zoom(calls: list[Any], gradients: list[Any], addends: list[Any] | None) -> Zoom:
    return Zoom(
        [_module_call(ModuleCall(*fields)) for fields in calls],
        [OutputGradient(call, place, _from_hex(packed)) for call, place, packed in gradients],
        addends and [Addend(outer, name, kind, _line(at), *rest) for outer, name, kind, at, *rest in addends],
    )


def _module_call(plain: ModuleCall) -> ModuleCall:
    at, _, *parts = cast(Any, plain[-5:])
    weights, inputs, outputs = ([Value(tuple(shape), _from_hex(text)) for shape, text in part] for part in parts)
    return plain._replace(at=_line(at), weights=weights, inputs=inputs, outputs=outputs)


def _from_hex(packed: str) -> Fingerprint:
    return next(_unpack(bytes.fromhex(packed)))


def load_json(text: bytes) -> Any:
    with suppress(RecursionError):
        level = [content := json.loads(text)]
        for _ in range(DEEPEST + 1):
            lists: list[Any] = [item for item in level if isinstance(item, list)]
            lists += [item.values() for item in level if isinstance(item, dict)]
            level = [part for parts in lists for part in parts]
            if not level:
                return content
    raise PastLimit(f"its JSON is nested deeper than the limit of {DEEPEST} levels")


def _pack(fingerprint: Fingerprint) -> bytes:
    return FINGERPRINT.pack(fingerprint.hash, fingerprint.norm, *fingerprint.sketch)


def _unpack(data: bytes) -> Iterator[Fingerprint]:
    return (Fingerprint(row[0], row[1], row[2:]) for row in FINGERPRINT.iter_unpack(data))


def _inputs(described: list[Any], data: bytes) -> Iterator[Input]:
    rows = struct.iter_unpack(f"{SAMPLE_HASH.format}{FINGERPRINT.size}s", data)
    for (network, kind, shape, dtype, tracked, at), (samples, rest) in zip(described, rows, strict=True):
        yield Input(network, kind, tuple(shape), dtype, tracked, _line(at), samples, next(_unpack(rest)))


def _layout(fields: dict[str, Any]) -> OptimizerLayout:
    fields["shapes"] = [tuple(shape) for shape in fields["shapes"]]
    return OptimizerLayout(**fields)


def _line(fields: list[Any] | None) -> SourceLine | None:
    return SourceLine(*fields) if fields else None
