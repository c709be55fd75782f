import os
import subprocess
import sys

import pytest
import torch

from tests.forecast.samples import small, waves

SCRIPT = """
import os, sys, torch
from rnnfast.forecast.model import train
from tests.forecast.samples import small, waves

losses, step = [], train.Trainer.step
train.Trainer.step = lambda trainer: losses.append(step(trainer)) or losses[-1]
rank = int(os.environ["RANK"])
torch.manual_seed(rank)
model = small(seed=None, verbose=True).fit(waves(), max_steps=30)
weights = torch.nn.utils.parameters_to_vector(model.network.parameters()).detach()
# Only one process runs out of time.
timed = small().fit(waves(), time_limit=1e-9 if rank else 1e9)
found = weights, torch.stack(losses), model.settings.seed, timed.fitted.checks[-1].step
torch.save(found, f"{sys.argv[1]}/{rank}.pt")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_processes_learn_one_model_from_different_windows(tmp_path, pytestconfig):
    small().fit(waves(), max_steps=1)  # so that neither process compiles
    (tmp_path / "fit.py").write_text(SCRIPT)
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, *launch.split(), "--local-addr", "127.0.0.1", tmp_path / "fit.py", tmp_path]
    local = {"PYTHONPATH": str(pytestconfig.rootpath), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=os.environ | local, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Settings: ") == 1
    (weights, losses, *rest), (other_weights, other_losses, *other_rest) = (
        torch.load(tmp_path / f"{n}.pt") for n in "01"
    )
    assert torch.equal(weights, other_weights)
    assert (losses != other_losses).all()
    assert rest == other_rest
