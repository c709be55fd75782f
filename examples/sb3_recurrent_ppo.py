"""sb3-contrib's RecurrentPPO without its Python loop over time. Run it to measure the gain on this machine.

Copy the two functions, and call `accelerate_ppo` on a model that is new or loaded. The weights stay the same objects,
and `model.save` writes a file that loads without rnnfast.
"""

import functools
import sys

from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from torch import Tensor

import rnnfast
from rnnfast.compare import race

State = tuple[Tensor, Tensor]


def process_sequence(features: Tensor, state: State, starts: Tensor, lstm: rnnfast.LSTM) -> tuple[Tensor, State]:
    """The policy steps through time only to zero the state where an episode starts, which `reset` does in one call."""
    batch = state[0].shape[1]
    x, reset = features.reshape(batch, -1, lstm.input_size), starts.reshape(batch, -1).bool()
    output, state = lstm(x.transpose(0, 1), state, reset=reset.T)
    return output.transpose(0, 1).flatten(0, 1), state


def accelerate_ppo(model: RecurrentPPO) -> RecurrentPPO:
    rnnfast.accelerate(model.policy)._process_sequence = process_sequence
    return model


def main(environment: str = "CartPole-v1") -> None:
    """Times a round of learning: collecting 128 steps of 8 environments, then 10 epochs over them."""
    models = {
        name: RecurrentPPO("MlpLstmPolicy", make_vec_env(environment, 8, seed=0), seed=0, device="cpu")
        for name in ("sb3-contrib", "rnnfast.accelerate", "accelerate_ppo")
    }
    rnnfast.accelerate(models["rnnfast.accelerate"].policy)
    accelerate_ppo(models["accelerate_ppo"])
    rounds = {name: functools.partial(model.learn, 1024, reset_num_timesteps=False) for name, model in models.items()}
    times = race(rounds, 1, "cpu")
    for name, time in times.items():
        print(f"{name:20} {time.seconds:6.2f} s  {times['sb3-contrib'].seconds / time.seconds:5.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
