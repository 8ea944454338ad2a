"""Accelerate's clip, which never reaches torch's when it is given nothing that has a gradient."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.nn.utils import clip_grad_norm_

from gradtight._torch.compiler import uncompiled
from gradtight.audit.observer.loss_graph import LossGraph
from gradtight.audit.observer.probe import Observed, Probe
from gradtight.audit.observer.registry import gradient_of
from gradtight.probe.backwards import BackwardCall

# These keep the gradients elsewhere than in `.grad`, and clip them there.
_CLIP_FOR_THEMSELVES = ("DEEPSPEED", "FSDP", "MEGATRON_LM")


class AccelerateProbe(Probe):
    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._patched = False

    def backward_begin(self, call: BackwardCall, graph: LossGraph | None) -> None:
        # The program may import it at any time before it trains.
        if not self._patched and (accelerator := getattr(sys.modules.get("accelerate"), "Accelerator", None)):
            self._patched = True
            self.observed.hooks.replace(accelerator, "clip_grad_norm_", self._watched(accelerator.clip_grad_norm_))

    def _watched(self, clip: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(clip)
        @uncompiled
        def watched(accelerator: Any, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
            if accelerator.distributed_type not in _CLIP_FOR_THEMSELVES:
                parameters = list(parameters)
                self.observed.hooks.run(_show_empty_clip, parameters, max_norm)
            return clip(accelerator, parameters, max_norm, *args, **kwargs)

        return watched


def _show_empty_clip(parameters: list[Any], limit: float) -> None:
    """With no gradient torch's clip does nothing, and the audit sees it like any other."""
    if all(gradient_of(parameter) is None for parameter in parameters):
        clip_grad_norm_(parameters, limit)
