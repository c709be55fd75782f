import zipfile

import pytest
import torch

import rnnfast
from tests.examples import load

RecurrentPPO = pytest.importorskip("sb3_contrib").RecurrentPPO
make_vec_env = pytest.importorskip("stable_baselines3.common.env_util").make_vec_env
example = load("sb3_recurrent_ppo")


def new_model():
    settings = {"n_steps": 48, "batch_size": 48, "n_epochs": 1, "policy_kwargs": {"lstm_hidden_size": 8}}
    return RecurrentPPO("MlpLstmPolicy", make_vec_env("CartPole-v1", 2, seed=0), seed=0, device="cpu", **settings)


def test_it_learns_the_same_weights_with_one_call_for_each_batch():
    theirs = new_model().learn(96)
    assert theirs.rollout_buffer.episode_starts.sum() > 2
    ours = example.accelerate_ppo(new_model())
    lines = rnnfast.explain(ours.learn, 96).splitlines()
    torch.testing.assert_close(ours.policy.state_dict(), theirs.policy.state_dict())
    assert all(line.startswith("CPU kernel") for line in lines)
    assert sum(line.endswith("[lstm_actor, 50 times]") for line in lines) == 1  # 48 steps, and two batches


def test_a_loaded_model_is_saved_again_without_rnnfast(tmp_path):
    original, path = new_model(), tmp_path / "model.zip"
    original.save(path)
    example.accelerate_ppo(RecurrentPPO.load(path, device="cpu")).save(path)
    with zipfile.ZipFile(path) as archive:
        assert not any(b"rnnfast" in archive.read(name) for name in archive.namelist())
    policy = RecurrentPPO.load(path, device="cpu").policy
    assert type(policy.lstm_actor) is torch.nn.LSTM
    torch.testing.assert_close(policy.state_dict(), original.policy.state_dict(), rtol=0, atol=0)
