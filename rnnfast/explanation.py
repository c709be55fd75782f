"""Says what runs a call."""

from collections.abc import Callable
from typing import Any

import torch

from rnnfast import engine


def explain(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """Runs `layer(*args, **kwargs)` and reports, a line per recurrent layer, which kernel ran or why torch did.

    The call is real, so it compiles what it needs, and the answer depends on `torch.no_grad` and `layer.eval()`.
    Torch's random state is put back afterwards.

        >>> print(rnnfast.explain(rnnfast.LSTM(32, 128), torch.randn(100, 64, 32)))
        CPU kernel: float32 in 512-bit vectors, 2 threads over batch rows
    """
    log: list[str] = []
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices), engine.logging_to(log):
        layer(*args, **kwargs)
    return "\n".join(log) or "torch, because the call reached no rnnfast layer"
