"""torchrl's LSTMModule and GRUModule, a batch of rollouts to one call. Run it to measure the gain on this machine.

Copy the three classes, and use the last two in the place of torchrl's. Their arguments, keys, results and state dicts
are the same.
"""

import functools
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch.nn.utils.rnn import pack_padded_sequence
from torchrl import modules

import rnnfast
from rnnfast.compare import race


class Fused:
    """torchrl pads every trajectory to the longest, with its states at every step. This packs only the input.

    `reset=` would start each trajectory from zeros, but a slice from a replay buffer starts from its stored state.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        rnnfast.accelerate(self)

    def forward(self: Any, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not (self.recurrent_mode and isinstance(data, TensorDictBase) and data.ndim):
            return super().forward(*args if data is None else (data, *args), **kwargs)
        (layer,), (x_key, *state_keys), (y_key, *next_keys) = self.children(), self.in_keys, self.out_keys
        x, starts = data[x_key].flatten(0, -2), data["is_init"].reshape(-1, data.shape[-1]).clone()
        starts[:, 0] = True
        first = starts.flatten().nonzero().flatten()
        lengths = first.diff(append=first.new_tensor([len(x)]))
        rows = first[:, None] + torch.arange(int(lengths.max()), device=first.device)
        rows = pack_padded_sequence(rows, lengths.cpu(), batch_first=True, enforce_sorted=False)

        stored = [data.get(key, None) for key in state_keys[: len(next_keys)]]
        state = [part.flatten(0, -3)[first].transpose(0, 1) for part in stored if part is not None]
        y, state = layer(rows._replace(data=x[rows.data]), state[0] if len(state) == 1 else state or None)

        def placed(values: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
            return values.new_zeros(len(x), *values.shape[1:]).index_copy_(0, at, values).unflatten(0, data.shape)

        data.set(y_key, placed(y.data, rows.data))
        for key, last in zip(next_keys, state if isinstance(state, tuple) else [state], strict=True):
            data.set(key, placed(last.transpose(0, 1), first + lengths - 1))
        return data


class LSTMModule(Fused, modules.LSTMModule):
    pass


class GRUModule(Fused, modules.GRUModule):
    pass


def rollouts(module: Any, *shape: int, length: int = 30) -> TensorDict:
    """Random data of this shape, with time last, in trajectories of about `length` steps."""
    (layer,), (x_key, *state_keys) = module.children(), module.in_keys
    states = {key: torch.randn(*shape, layer.num_layers, layer.hidden_size) for key in state_keys[:-1]}
    starts = torch.rand(*shape, 1) < 1 / length
    return TensorDict({x_key: torch.randn(*shape, layer.input_size), "is_init": starts, **states}, shape)


def main() -> None:
    """Times forward and backward on 32 rollouts of 128 steps, whose trajectories differ from call to call."""

    def step(module: Any, batches: list[TensorDict]) -> None:
        batches.append(batches.pop(0))
        module(batches[0].copy())["y"].square().sum().backward()

    for ours, theirs in (LSTMModule, modules.LSTMModule), (GRUModule, modules.GRUModule):
        settings = {"input_size": 32, "hidden_size": 128, "in_key": "x", "out_key": "y", "default_recurrent_mode": True}
        contenders = {"torchrl": theirs(**settings), "rnnfast.accelerate": rnnfast.accelerate(theirs(**settings))}
        contenders["this example"] = ours(**settings)
        batches = [rollouts(contenders["torchrl"], 32, 128) for _ in range(40)]
        times = race({name: functools.partial(step, one, list(batches)) for name, one in contenders.items()}, 5, "cpu")
        for name, time in times.items():
            gain = times["torchrl"].seconds / time.seconds
            print(f"{ours.__name__:10} {name:20} {1e3 * time.seconds:6.1f} ms  {gain:5.2f}x")


if __name__ == "__main__":
    main()
