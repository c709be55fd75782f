import pytest
import torch

import rnnfast
from tests.examples import load

modules = pytest.importorskip("torchrl.modules")
example = load("torchrl_modules")
each_module = pytest.mark.parametrize("name", ["LSTMModule", "GRUModule"])


def twins(name):
    ours, theirs = (getattr(source, name)(3, 8, 2, in_key="x", out_key="y") for source in (example, modules))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@each_module
@pytest.mark.parametrize(("shape", "length"), [((4, 12), 4), ((12,), 4), ((2, 3, 12), 4), ((4, 12), 10**9)])
@pytest.mark.parametrize("stored", [True, False])
def test_rollouts_give_the_results_and_gradients_of_torchrl(name, shape, length, stored):
    ours, theirs = twins(name)
    data = example.rollouts(theirs, *shape, length=length)
    data = data if stored else data.select("x", "is_init")

    def results(module):
        found = [module(data.copy())[key] for key in module.out_keys]
        return found, torch.autograd.grad(sum(value.sin().mean() for value in found), list(module.parameters()))

    with modules.set_recurrent_mode(True):
        torch.testing.assert_close(results(ours), results(theirs))
        assert rnnfast.explain(ours, data).startswith("CPU kernel")


@each_module
def test_single_steps_are_those_of_torchrl(name):
    ours, theirs = twins(name)
    data = example.rollouts(theirs, 6, length=2)
    torch.testing.assert_close(ours(data.copy()).to_dict(), theirs(data.copy()).to_dict())
    torch.testing.assert_close(ours(**data), theirs(**data))
