"""Private attributes of tensors, and the kernels that take a whole list of them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradtight._torch.check import alias, getter, guarded

# The count of in-place changes: the only way to tell that a tensor was written without reading it.
version_of: Callable[[Tensor], int] = getter("torch.Tensor._version")
# The tensor that a view was taken from, or None.
base_of: Callable[[Tensor], Tensor | None] = getter("torch.Tensor._base")
# How many owners a tensor has inside torch. A graph that has saved it is one.
use_count: Callable[[Tensor], int] = alias("torch.Tensor._use_count", rare=True)
# The same for all views of one storage, and much quicker than `untyped_storage()`.
storage_id: Callable[[Tensor], int] = alias("torch._C._storage_id")
# What `register_hook` has put on a tensor, or None.
gradient_hooks = getter("torch.Tensor._backward_hooks")
accumulation_hooks = getter("torch.Tensor._post_accumulate_grad_hooks")

# The public `values` and `indices` refuse a sparse tensor that is not coalesced, as gradients seldom are.
sparse_values: Callable[[Tensor], Tensor] = alias("torch.Tensor._values", rare=True)
sparse_indices: Callable[[Tensor], Tensor] = alias("torch.Tensor._indices", rare=True)

# One kernel for many tensors, as torch's own optimizers and clipping use.
foreach_norm: Callable[..., list[Tensor]] = alias("torch._foreach_norm")
flatten_tensors: Callable[..., Tensor] = alias("torch._C._nn.flatten_dense_tensors")
foreach_add_ = alias("torch._foreach_add_")
foreach_mul_ = alias("torch._foreach_mul_")
foreach_copy_ = alias("torch._foreach_copy_")


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or else the tensor itself. The public `to_local` goes through autograd."""
    return _shard_of(tensor) if hasattr(tensor, "device_mesh") else tensor


@guarded
def _shard_of(dtensor: Any) -> Tensor:
    return dtensor._local_tensor  # type: ignore[no-any-return]
