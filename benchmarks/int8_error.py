"""The error of narrow weights on trained networks, beside that of torch's `quantize_dynamic`.

The networks are read from wheels, which are not installed: `pip download --no-deps g2p_en resemblyzer -d DIR`.
"""

import argparse
import io
import re
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import rnnfast
from benchmarks import ROOT
from benchmarks.harness import tables
from benchmarks.suites import servers

STEPS = 10_000
RATE = 16_000


def spelling(folder: Path) -> tuple[nn.Module, Tensor]:
    """The encoder of g2p_en (Park and Kim), which pronounces English words, on the words of our licence."""
    arrays = np.load(_member(folder, "g2p_en", "checkpoint20.npz"))
    layer = nn.GRU(256, 256)
    names = {f"{kind}_{side}_l0": f"enc_{kind[0]}_{side}" for kind in ("weight", "bias") for side in ("ih", "hh")}
    layer.load_state_dict({ours: torch.from_numpy(arrays[theirs]) for ours, theirs in names.items()})
    words = re.findall("[a-z]+", (ROOT / "LICENSE").read_text("utf-8").lower())
    symbols = [symbol for word in words for symbol in (*(ord(letter) - ord("a") + 3 for letter in word), 2)]
    return layer, torch.from_numpy(arrays["enc_emb"][np.resize(symbols, STEPS)])[:, None]


def voices(folder: Path) -> tuple[nn.Module, Tensor]:
    """The speaker encoder of Resemblyzer (Resemble AI), on the mel spectrum of a synthetic voice."""
    saved = torch.load(_member(folder, "resemblyzer", "pretrained.pt"), "cpu", weights_only=True)["model_state"]
    layer = nn.LSTM(40, 256, 3)
    layer.load_state_dict({name: saved[f"lstm.{name}"] for name in layer.state_dict()})

    def wandering(low: float, high: float) -> Tensor:
        """A value per frame that moves at the pace of syllables."""
        return nn.functional.interpolate(torch.empty(1, 1, STEPS // 15).uniform_(low, high), STEPS, mode="linear")[0].T

    hertz, pitch = torch.linspace(0, RATE / 2, 201), wandering(90, 220)
    formants = sum(
        1 / (1 + ((hertz - wandering(*span)) / 120) ** 2) for span in ((300, 800), (900, 2200), (2400, 3200))
    )
    harmonics = (torch.cos(torch.pi * hertz / pitch) ** 8 + 0.02 * torch.rand(STEPS, 201)) / (1 + hertz / 500)
    power = (8 * wandering(-0.3, 1).clamp(min=0.01) * formants * harmonics) ** 2
    edges = 700 * (torch.logspace(0, float(np.log10(1 + RATE / 2 / 700)), 42) - 1)
    rising, falling = (hertz[:, None] - edges[:-2]) / edges.diff()[:-1], (edges[2:] - hertz[:, None]) / edges.diff()[1:]
    return layer, (power @ (torch.minimum(rising, falling).clamp(min=0) * 2 / (edges[2:] - edges[:-2])))[:, None]


def _member(folder: Path, package: str, name: str) -> io.BytesIO:
    wheels = [path for path in folder.glob("*.whl") if path.name.lower().startswith(package)]
    if not wheels:
        raise SystemExit(f"{folder} has no wheel of {package}")
    with zipfile.ZipFile(wheels[0]) as wheel:
        return io.BytesIO(wheel.read(f"{package}/{name}"))


def errors(layer: nn.Module, x: Tensor) -> dict[str, Tensor]:
    """Each step's squared error, over the output's mean square."""
    theirs = servers.quantize_dynamic(layer)
    state = None
    found = {weights: rnnfast.freeze(layer, weights)(x)[0] for weights in ("float16", "bfloat16", "int8")}
    found["`quantize_dynamic`, whole"] = theirs(x)[0]
    # It gives all of a call's input one scale, so it errs less when it is given a frame at a time.
    found["`quantize_dynamic`, by frames"] = torch.cat(
        [(state := theirs(f, state and state[1]))[0] for f in x.split(1)]
    )
    expected = layer.double()(x.double())[0]
    return {name: (y - expected).square().mean((1, 2)) / expected.square().mean() for name, y in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.int8_error", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="where the wheels are")
    folder, lines = parser.parse_args().folder, []
    torch.manual_seed(0)
    for title, load in {"g2p_en, GRU of 256": spelling, "Resemblyzer, LSTM of 256 x 3": voices}.items():
        with torch.no_grad():
            found = errors(*load(folder))
        for steps, part in (("All", slice(None)), ("The last 1,000", slice(-1000, None))):
            lines.append([title, steps, *(f"{error[part].mean().sqrt():.2%}" for error in found.values())])
    print(tables.markdown(["Network", "Steps", *found], lines))


if __name__ == "__main__":
    main()
