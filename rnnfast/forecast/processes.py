"""The processes that `torchrun` starts, which train one model together. Without it there is one."""

import atexit
import os

import torch
from torch import distributed


def together() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def rank() -> int:
    return distributed.get_rank() if together() else int(os.environ["RANK"]) if _launched() else 0


def size() -> int:
    return distributed.get_world_size() if together() else 1


def join() -> None:
    """Starts the process group under `torchrun`, unless the caller has."""
    if not _launched() or distributed.is_initialized():
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())


def largest(value: int) -> int:
    """The largest of the processes' values, which is how they agree on a seed and on when to stop."""
    if not together():
        return value
    shared = torch.tensor(int(value), device="cuda" if distributed.get_backend() == "nccl" else "cpu")
    distributed.all_reduce(shared, distributed.ReduceOp.MAX)
    return int(shared)


def _launched() -> bool:
    return distributed.is_available() and distributed.is_torchelastic_launched()
