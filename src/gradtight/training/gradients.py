"""Arithmetic on gradients, in place."""

from gradtight.training.autograd.backward import Gradients


def add_into(sums: Gradients, grads: Gradients) -> None:
    """Add `grads` to `sums`, which takes over their memory."""
    if not sums:
        sums.update(grads)
        return
    for parameter, grad in grads.items():
        if (held := sums.get(parameter)) is None:
            sums[parameter] = grad
        elif held.is_sparse and not grad.is_sparse:
            sums[parameter] = grad.add_(held)
        else:
            held.add_(grad)


def multiply(grads: Gradients, factor: float) -> Gradients:
    if factor != 1:
        for grad in grads.values():
            grad.mul_(factor)
    return grads
