"""The calls that are left to cuDNN although we have kernels for them.

cuDNN has a persistent float16 kernel whose published times are level with our estimate for the grid tier. Until
`gpu_check --tune` has compared the two, it keeps the shapes that torch uses it for and that no cluster of ours holds.
"""

from rnnfast_kernels.cuda.plan import planner
from rnnfast_kernels.cuda.plan.planner import Limits
from rnnfast_kernels.problem import Problem

REASON = "cuDNN has a persistent float16 kernel for this shape, which is too large for a cluster"


def is_persistent(problem: Problem, limits: Limits) -> bool:
    """Whether torch picks that kernel for a lone, unpacked layer. It excludes the other cases as slow or unreliable."""
    cell, dtype, batch, inputs, hidden, directions = (
        problem.cell,
        problem.dtype,
        problem.batch,
        problem.inputs,
        problem.hidden,
        problem.directions,
    )
    device = limits.capability >= (8, 0) and limits.capability[1] != 6 and limits.multiprocessors >= 98
    shape = directions == 1 and hidden <= 1024 and hidden % 128 == inputs % 128 == batch % 8 == 0 and batch <= 128
    kind = cell.kind == "lstm" or (cell.kind == "rnn" and (batch < 96 or hidden < 896))
    return dtype == "float16" and device and shape and kind


def keeps(problem: Problem, limits: Limits) -> bool:
    if problem.steps == 1 or not is_persistent(problem, limits):
        return False
    return planner.choose(problem, limits, tf32=False).tier in ("grid", "step")
