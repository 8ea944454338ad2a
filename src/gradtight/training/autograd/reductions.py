"""How a loss reduced its batch to one number, read from the top of its graph.

The mean of the parts' losses is the whole batch's loss only if each is a mean over all of its samples. A mean over
the unmasked tokens must be weighted by their number, and a sum must be summed.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradtight._torch.compiled_regions import divisors_in, is_compiled
from gradtight.training.autograd import nodes
from gradtight.training.autograd.graph import Node
from gradtight.training.autograd.nodes import Shape, constant_of, operation

Slot = tuple[Node, int]  # a node, and which of its inputs
Number = Tensor | float

_MEAN, _SUM = 1, 2  # at::Reduction
_KEEPS_VALUES = {
    "ToCopy",
    "Clone",
    "Alias",
    "View",
    "UnsafeView",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Stack",
    "Cat",
    "NanToNum",
}
_ROUNDING = 1e-5  # of a reciprocal or a sum in 32 bits
_SUMS = {"Sum", "Nansum"}
_MASKS = {"Mul", "Dot", "MaskedFill", "Where", "Index", "MaskedSelect", "NllLoss", "NllLoss2D"}
_TRUNK = 12  # nodes: enough for a pointwise loss and an output layer, and well short of the network's body


@dataclass
class Reduction:
    """One summand of a term. A "counted" one is a mean over `count` things, whose number may vary with the data."""

    kind: Literal["mean", "sum", "counted"]
    node: Node
    shape: Shape = ()  # of what was reduced
    count: float = 0
    is_masked: bool = False  # the count is not simply the batch's size
    may_be_constant: bool = False  # the count is a Python number that fits nothing in the graph
    is_ordinary: bool = False  # the count is a Python number that the shape accounts for
    obstacle: str = ""  # what keeps it from being weighted by its count
    slots: list[Slot] = field(default_factory=list)  # where its gradient leaves the term's sum
    factor: Number | None = None  # the term is linear in it, by this

    def lengths(self) -> set[int]:
        """What the batch's length may be: the loss may have flattened it with another dimension."""
        shapes = [self.shape, *map(nodes.output_shape, nodes.trunk(self.node, _TRUNK))]
        return {shape[0] for shape in shapes if shape}

    def is_of_one_sample(self) -> bool:
        """Whether it comes from a loop over the batch, whose mean is a mean over samples again."""
        for node in nodes.trunk(self.node, _TRUNK):
            if operation(node) in ("Select", "Unbind") and node._saved_dim == 0:
                return True
            if operation(node) in ("Mm", "Addmm", "Convolution"):
                break
        return False

    def value(self) -> Tensor | None:
        """Its part of the term's value, if the graph has kept enough to tell."""
        node = self.node
        if self.factor is None or not operation(node).startswith("NllLoss"):
            return None
        ignored = nodes.signed(node._saved_ignore_index)
        with torch.no_grad(), torch.autocast(node._saved_target.device.type, enabled=False):
            arguments = node._saved_self, node._saved_target, node._saved_weight
            reduction = "mean" if node._saved_reduction == _MEAN else "sum"
            return torch.nn.functional.nll_loss(*arguments, ignore_index=ignored, reduction=reduction) * self.factor


@dataclass(frozen=True)
class _Way:
    """From the term down to a node."""

    slot: Slot | None = None
    factor: Number = 1
    multipliers: tuple[Number, ...] = ()
    divisors: tuple[Number, ...] = ()


def reductions_in(term: Tensor, weights: Collection[Tensor]) -> list[Reduction]:
    """The summands of a scalar, in the order in which they were written."""
    return [] if term.grad_fn is None else _summands(term.grad_fn, _Way(), weights)


def _summands(top: Node, way: _Way, weights: Collection[Tensor]) -> list[Reduction]:
    found, todo = [], [(top, way)]
    while todo:
        node, way = todo.pop()
        if (below := _linear_inputs(node, way)) is not None:
            todo += reversed(below)
            continue
        for reduction in _read(node, way, weights):
            reduction.slots = [way.slot] if way.slot else []
            found.append(reduction)
    return found


def _linear_inputs(node: Node, way: _Way) -> list[tuple[Node, _Way]] | None:
    """The inputs of a node that only adds or scales scalars, or None for any other."""
    name, edges = operation(node), node.next_functions
    signs: list[Number] = [1] * len(edges)
    if name in ("Sum", "Mean") and _joins_losses(node):
        signs = [1 if name == "Sum" else 1 / math.prod(nodes.input_shape(node))]
    elif not nodes.has_scalar_inputs(node):
        return None
    elif name in ("Add", "Sub"):
        signs = [1, node._saved_alpha * (1 if name == "Add" else -1)]
    elif name in ("Neg", "Rsub"):
        signs = [-1, 1]
    elif name == "Mul" and (constant := constant_of(node)) is not None:
        way = replace(way, factor=way.factor * constant, multipliers=(*way.multipliers, constant))
    elif name == "Div" and edges[0][0] is not None and (constant := constant_of(node)) is not None:
        way = replace(way, factor=way.factor / constant, divisors=(*way.divisors, constant))
    elif name not in _KEEPS_VALUES:
        return None
    return [
        (child, replace(way, slot=(node, index), factor=way.factor * signs[index]))
        for index, (child, _) in enumerate(edges)
        if child is not None
    ]


def _joins_losses(node: Node) -> bool:
    """Whether a reduction is of scalars, as in `torch.stack(losses).sum()` or a second `loss.mean()`."""
    child = node.next_functions[0][0]
    if operation(child) in ("Stack", "Cat"):
        return nodes.has_scalar_inputs(child)
    return not nodes.input_shape(child if operation(child) in ("Unsqueeze", "View") else node)


def _read(node: Node, way: _Way, weights: Collection[Tensor]) -> list[Reduction]:
    if isinstance(node, BackwardCFunction):
        return _read_custom(node, weights)
    name, mode = operation(node), getattr(node, "_saved_reduction", None)
    shape = nodes.input_shape(node)
    if name.startswith("NllLoss") and mode == _MEAN:
        labels, count = (shape[0], *shape[2:]) if len(shape) > 1 else (1,), float(node._saved_total_weight)
        is_masked = count != math.prod(labels) or _is_selected(node)
        return [Reduction("counted", node, labels, count, is_masked, factor=way.factor)]
    if name == "Mean" or mode == _MEAN:
        return [_read_mean(node, shape, way)]
    if name in _SUMS or mode == _SUM or (name == "Dot" and way.divisors):
        return [_read_sum(node, shape, way, weights)]
    if nodes.inputs(node) and nodes.has_scalar_inputs(node):
        return _read_function(node, way, weights)
    return [Reduction("mean", node)]


def _read_mean(node: Node, shape: Shape, way: _Way) -> Reduction:
    size = math.prod(shape)
    if _is_selected(node):  # x[mask].mean()
        return Reduction("counted", node, shape, size, is_masked=True)
    if way.divisors and (mask := _mask_under(node)) is not None:  # (x * mask).mean() / mask.mean()
        share = float(mask.float().mean())
        if any(math.isclose(float(each), share, rel_tol=1e-2, abs_tol=1e-5) for each in way.divisors):
            return Reduction("counted", node, shape, share * size, is_masked=share != 1)
    return Reduction("mean", node, shape)


def _read_sum(node: Node, shape: Shape, way: _Way, weights: Collection[Tensor]) -> Reduction:
    inner = _divisors_under(node, shape)
    if inner is None or not nodes.depends_on_data(node, weights):
        return Reduction("mean", node)
    rows = shape[0] if shape else 1
    divisors = [*way.divisors, *inner]
    reciprocals = _counts_among_factors(node, shape, way)
    divisors += reciprocals
    if not divisors:
        return Reduction("sum", node, shape, factor=way.factor)
    count = math.prod(abs(float(each)) for each in divisors)
    if count <= 1 and _is_empty(node):  # the count was clamped
        count = 0
    fits_shape = rows > 0 and count > 0 and count % rows == 0 and not _is_selected(node)
    result = Reduction("counted", node, shape, count, is_masked=not fits_shape, factor=way.factor)
    if all(map(_is_python_number, divisors)):
        result.is_ordinary = fits_shape and not any(map(_may_mask, [node, *nodes.trunk(node, 2)]))
        # 0.25 * x.sum() over four rows could be either.
        is_round_factor = any(n and 1000 % n == 0 for n in reciprocals) and all(map(_is_python_number, way.multipliers))
        result.may_be_constant = (is_round_factor and bool(way.multipliers)) or not _is_accounted_for(result)
        result.is_ordinary &= not result.may_be_constant
    return result


def _counts_among_factors(node: Node, shape: Shape, way: _Way) -> list[float]:
    """The `n` of `1 / n * x.sum()`, or of `(x * weights).sum()` where each weight is 0 or `1 / n`."""
    counts: set[float] = {*shape[:1], math.prod(shape)}
    if (mask := _mask_under(node)) is not None and mask.dim() == len(shape) and mask.shape[:1] == shape[:1]:
        chosen = int(mask.count_nonzero())
        counts |= {chosen, chosen * math.prod(shape) / max(mask.numel(), 1)}
        if mask.is_floating_point() and mask.numel():
            if mask.isnan().all():  # 0 / 0
                return [0]
            if chosen > 1 and math.isclose(float(mask.sum()), 1, rel_tol=_ROUNDING):
                return [chosen]
    for factor in way.multipliers:
        # A half is more likely the constant of a square than a batch of two, unless it was computed as a tensor.
        candidates = [n for n in counts if n > 2 or not _is_python_number(factor)]
        inverse = 1 / abs(float(factor)) if factor else math.inf
        if found := [n for n in candidates if math.isclose(inverse, n, rel_tol=_ROUNDING)]:
            return found[:1]
    return []


def _is_accounted_for(mean: Reduction) -> bool:
    """Whether a Python number that divides a sum may be a count: of rows, of labels, or of a mask's elements."""
    node, count = mean.node, float(mean.count)
    if (
        not count
        or not count.is_integer()
        or any(length and count % length == 0 for length in (*mean.shape[:1], *mean.lengths()) if length > 1)
    ):
        return True
    if count in mean.shape or count == math.prod(mean.shape):
        return True
    if operation(node).startswith("NllLoss"):
        labelled = int((node._saved_target != nodes.signed(node._saved_ignore_index)).sum())
        return labelled > 0 and count % labelled == 0
    return _is_selected(node) or any(map(_may_mask, nodes.trunk(node, 2)))


def _read_function(node: Node, way: _Way, weights: Collection[Tensor]) -> list[Reduction]:
    """Any other function of scalars: an exponential, a clamp, a product of two."""
    with_data = [child for child in nodes.inputs(node) if nodes.depends_on_data(child, weights)]
    name = operation(node)
    is_linear = len(with_data) == 1 and (name == "Mul" or (name == "Div" and with_data[0] is node.next_functions[0][0]))
    inner = [each for child in with_data for each in _summands(child, way if is_linear else _Way(), weights)]
    if is_linear and len({(each.kind, each.count) for each in inner}) == 1:  # times a weight that is learned
        return [replace(inner[0], factor=None)]
    return _behind("a function that is not linear", node, inner)


def _read_custom(node: Node, weights: Collection[Tensor]) -> list[Reduction]:
    if is_compiled(node):
        obstacle = "a compiled region"
        counts = divisors_in(node)
        return [Reduction("counted", node, (), *each, obstacle=obstacle) for each in counts] or [
            Reduction("mean", node)
        ]
    if len(below := nodes.inputs(node)) == 1 and nodes.has_scalar_inputs(node):  # a wrapper's mark on an output
        return _read_through(below[0], node, weights)
    return [Reduction("mean", node)]


def _read_through(child: Node, node: Node, weights: Collection[Tensor]) -> list[Reduction]:
    inner = _summands(child, _Way(), weights)
    if len({(each.kind, each.count) for each in inner}) == 1:
        return [replace(inner[0], factor=None)]
    return _behind("a custom autograd Function", node, inner)


def _behind(obstacle: str, node: Node, inner: list[Reduction]) -> list[Reduction]:
    counted = [replace(each, obstacle=obstacle, factor=None) for each in inner if each.kind == "counted"]
    return counted or [Reduction("mean", node)]


def _divisors_under(node: Node, shape: Shape) -> list[Number] | None:
    """Those of `(x / n).sum()`. None if the batch was reduced before, as in `x.mean(0).sum()` or a Dice loss."""
    divisors: list[Number] = []
    is_linear = True
    for below in nodes.trunk(node, _TRUNK):
        name = operation(below)
        if name in ("Mean", "Var", "Std", *_SUMS) and _reduces_rows(below):
            return divisors if is_linear and name in _SUMS else None
        if name == "Mm" and operation(below.next_functions[0][0]) in ("T", "Permute", "Transpose"):
            return None  # x.T @ x, a covariance
        if name in ("Mm", "Addmm", "Bmm", "Convolution"):
            break
        constant = constant_of(below) if is_linear and name in ("Mul", "Div") else None
        if (
            name == "Div"
            and constant is not None
            and below.next_functions[0][0]
            and torch.as_tensor(constant).numel() == 1
        ):
            if not _is_python_number(constant) or float(constant) in (
                *shape[:1],
                math.prod(shape),
                *nodes.input_shape(below)[:1],
            ):
                divisors.append(constant)
        elif not (name in _KEEPS_VALUES or name in _SUMS or name == "Neg" or (name == "Mul" and constant is not None)):
            is_linear = False
    return divisors


def _reduces_rows(node: Node) -> bool:
    dims, rank = getattr(node, "_saved_dim", None), len(nodes.input_shape(node))
    return not dims or any(nodes.signed(dim) in (0, -rank) for dim in dims)


def _is_selected(node: Node) -> bool:
    """Whether the rows that the node reduces were picked by a boolean mask."""
    trunk = list(nodes.trunk(node, _TRUNK))
    if {"Index", "MaskedSelect"}.isdisjoint(map(operation, trunk)):  # quicker than reading their shapes
        return False
    rows = nodes.input_shape(node)[:1]
    for below in trunk:
        if nodes.output_shape(below)[:1] != rows:
            break
        name = operation(below)
        if name == "MaskedSelect":
            return True
        if name == "Index" and any(each is not None and each.dtype == torch.bool for each in below._saved_indices):
            return True
    return False


def _may_mask(node: Node) -> bool:
    name = operation(node)
    if name == "Mul":
        return isinstance(constant := constant_of(node), Tensor) and constant.dim() > 0
    return name in _MASKS


def _mask_under(node: Node) -> Tensor | None:
    """What the reduced tensor was multiplied by, or filled with zeros outside of."""
    for below in nodes.trunk(node, 2):
        name = operation(below)
        if name == "Mul" and _may_mask(below):
            return torch.as_tensor(constant_of(below))
        if name == "MaskedFill":
            return ~below._saved_mask  # type: ignore[no-any-return]
        if name == "Where":
            return below._saved_condition if below.next_functions[0][0] else ~below._saved_condition  # type: ignore[no-any-return]
    return None


def _is_empty(node: Node) -> bool:
    if operation(node).startswith("NllLoss"):
        return not node._saved_total_weight
    mask = _mask_under(node)
    return 0 in nodes.input_shape(node) or (mask is not None and not mask.any())


def _is_python_number(number: Number) -> bool:
    """torch saves one as a 64-bit tensor that, unlike a real one, gives way to a narrower type."""
    if not isinstance(number, Tensor):
        return True
    narrow = torch.empty((), dtype=torch.float16 if number.is_floating_point() else torch.int8, device="cpu")
    return number.element_size() == 8 and torch.result_type(number, narrow) == narrow.dtype
