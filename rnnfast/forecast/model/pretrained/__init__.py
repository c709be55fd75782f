"""The network that knows something before it sees the data: its weights, and what it reads."""

from pathlib import Path

import safetensors.torch
import torch

from rnnfast.forecast.model.network import Seq2Seq
from rnnfast.forecast.model.pretrained import summary

WEIGHTS = Path(__file__).with_name("weights.safetensors")


def load(device: str) -> Seq2Seq:
    """A copy of its own for each caller."""
    with torch.device("meta"):  # takes no random numbers
        network = summary.network().eval()
    network.load_state_dict(safetensors.torch.load(WEIGHTS.read_bytes()), assign=True)
    return network.to(device)
