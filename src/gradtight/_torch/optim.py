"""What optimizers, their schedulers and the loss scaler have no public way to."""

from gradtight._torch.check import require

FIND_OVERFLOW = "_check_inf_per_device"
"""Ahead of a fused step, a `GradScaler` runs its unscaling with a factor of 1 in this method, to find overflows."""
require(f"torch.amp.GradScaler.{FIND_OVERFLOW}")
