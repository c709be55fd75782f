import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

import rnnfast


def problem():
    torch.manual_seed(0)
    return torch.nn.LSTM(3, 5, num_layers=2), torch.randn(6, 4, 3)


def train(model, x, steps=3):
    optimiser = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(steps):
        optimiser.zero_grad()
        model(x)[0].square().mean().backward()
        optimiser.step()


def train_sharded(when, x, path):
    """Accelerates before or after `fully_shard`, and restores before the last step."""
    model, mesh = problem()[0], init_device_mesh("cpu", (2,))
    fully_shard(rnnfast.accelerate(model) if when == "before" else model, mesh=mesh)
    rnnfast.accelerate(model)
    assert rnnfast.explain(train, model, x, 2) == rnnfast.explain(model, x) + " [2 times]"
    assert rnnfast.explain(model, x).startswith("CPU kernel")
    model.reshard()
    assert type(rnnfast.restore(model)).__bases__ == (FSDPModule, torch.nn.LSTM)
    train(model, x, 1)
    torch.save({name: value.full_tensor() for name, value in model.state_dict().items()}, path)


def worker(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, x = problem()
    train(DistributedDataParallel(rnnfast.accelerate(model)), x.chunk(2, dim=1)[rank])
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    for when in ("before", "after"):
        train_sharded(when, x.chunk(2, dim=1)[rank], folder / f"{when}-{rank}.pt")
    distributed.destroy_process_group()


def test_two_processes_train_like_one(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
    model, x = problem()
    train(model, x)
    for name in [f"{prefix}{rank}.pt" for prefix in ("", "before-", "after-") for rank in range(2)]:
        torch.testing.assert_close(torch.load(tmp_path / name), model.state_dict())
