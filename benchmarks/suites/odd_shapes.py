"""The layers on CPU shapes far from the grid: tiny, ragged, lopsided and large."""

from benchmarks.suites import grids, layers

TITLE = "Odd shapes"


def cases(device: str) -> list[layers.LayerCase]:
    return layers.cases(device, grids.ODD) if device == "cpu" else []
