"""The shapes that speed is measured on. They are samples: no kernel or planner may be keyed to them."""

from typing import NamedTuple


class Shape(NamedTuple):
    """One row of a grid: T steps, B batch, I inputs and H hidden units."""

    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int = 1
    bidirectional: bool = False
    packed: bool = False

    def __str__(self) -> str:
        extras = {f"{self.layers} layers": self.layers > 1, "bidirectional": self.bidirectional, "packed": self.packed}
        return " ".join([str(self[:4]), *(name for name, present in extras.items() if present)])


CPU = (
    Shape(1, 1, 64, 128),
    Shape(100, 1, 40, 64),
    Shape(100, 1, 40, 256),
    Shape(100, 32, 8, 32),
    Shape(100, 32, 16, 64),
    Shape(1000, 8, 4, 48),
    Shape(100, 64, 32, 128),
    Shape(15, 200, 5, 250),
    Shape(100, 32, 256, 256),
    Shape(50, 64, 512, 512),
)

ODD = (
    Shape(300, 1, 1, 2),
    Shape(70, 250, 3, 5),
    Shape(50, 500, 16, 16),
    Shape(20, 300, 300, 20),
    Shape(30, 3, 700, 33),
    Shape(210, 11, 27, 97),
    Shape(40, 17, 100, 383),
    Shape(1, 5, 520, 520),
    Shape(30, 4, 128, 1024),
)

# One step, from the state that the last left.
SERVING = (
    Shape(1, 1, 64, 128),
    Shape(1, 1, 128, 128, layers=2),
    Shape(1, 1, 256, 256, layers=2),
    Shape(1, 4, 256, 256, layers=2),
    Shape(1, 1, 384, 384, layers=3),
    Shape(1, 1, 640, 640, layers=2),
    Shape(1, 8, 640, 640, layers=2),
    Shape(1, 16, 64, 256),
)

_BASE = Shape(64, 16, 32, 64)
SCALING = (
    _BASE,
    *(_BASE._replace(steps=steps) for steps in (4, 16, 256, 1024)),
    *(_BASE._replace(batch=batch) for batch in (1, 4, 64, 256)),
    *(_BASE._replace(hidden=hidden) for hidden in (4, 16, 256, 1024)),
)

GPU = (
    Shape(1, 200, 5, 250),
    Shape(100, 1, 40, 64),
    Shape(100, 32, 16, 64),
    Shape(1000, 16, 32, 128),
    Shape(256, 64, 64, 192),
    Shape(15, 200, 5, 250),
    Shape(256, 32, 256, 256),
    Shape(128, 256, 64, 256),
    Shape(256, 64, 512, 512),
    Shape(1024, 16, 768, 768),
    Shape(128, 64, 1024, 1024),
    Shape(256, 32, 256, 256, layers=2, bidirectional=True),
    Shape(256, 32, 256, 256, packed=True),
)
