"""Says what runs a call."""

import collections
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import nn

from rnnfast import engine, swap


def explain(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """Runs `layer(*args, **kwargs)` and reports, a line per recurrent layer, which kernel ran or why torch did.

    A line ends with the layer's name within its model, and how often it ran if more than once. The call is real, so it
    compiles what it needs, and the answer depends on `torch.no_grad` and `layer.eval()`. Torch's random state is put
    back afterwards.

        >>> print(rnnfast.explain(torch.nn.Sequential(rnnfast.LSTM(32, 128)), torch.randn(100, 64, 32)))
        CPU kernel: float32 in 512-bit vectors, 2 threads over batch rows [0]
    """
    log = _Log()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices), engine.logging_to(log):
        layer(*args, **kwargs)

    named = {module: name for model in reversed(log.models) for module, name in swap.names(model).items() if name}
    owners, lines = {owner for owner, _ in log.counts}, []
    for (owner, line), count in log.counts.items():
        unnamed = type(owner).__name__ if owner is not None and len(owners) > 1 else ""
        lines.append(_labelled(line, named.get(owner, unnamed), f"{count} times" if count > 1 else ""))

    model = getattr(layer, "__self__", layer)
    for module, name in swap.recurrent_layers(model) if isinstance(model, nn.Module) else ():
        if name and not swap.is_ours(module):  # nothing tells us whether it ran
            lines.append(_labelled(f"torch, because {swap.obstacle(module) or 'it was not accelerated'}", name))
    return "\n".join(lines) or "torch, because the call reached no rnnfast layer"


def _labelled(line: str, *labels: str) -> str:
    return f"{line} [{', '.join(filter(None, labels))}]" if any(labels) else line


class _Log(list[str]):
    """Counts each line for the module that is running, as the Python stack shows it.

    Hooks would tell too, but they change what runs: `scan` fuses no step that has one.
    """

    def __init__(self) -> None:
        self.counts: collections.Counter[tuple[nn.Module | None, str]] = collections.Counter()
        self.models: dict[nn.Module, None] = {}  # every module that was on the stack, outer before inner

    def __iadd__(self, lines: Iterable[str]) -> Self:  # type: ignore[override,misc]
        frame, running = inspect.currentframe(), []
        while frame and frame.f_code is not explain.__code__:
            if frame.f_code.co_varnames[:1] == ("self",) and isinstance(found := frame.f_locals.get("self"), nn.Module):
                running.append(found)
            frame = frame.f_back
        self.models |= dict.fromkeys(reversed(running))
        self.counts.update((running[0] if running else None, line) for line in dict.fromkeys(lines))
        return self

    def append(self, line: str) -> None:
        self += [line]
