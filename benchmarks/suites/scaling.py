"""How an LSTM's time and memory grow on a CPU with each of T, B and H."""

from benchmarks.suites import grids, layers

TITLE = "Growth with T, B and H"


def cases(device: str) -> list[layers.LayerCase]:
    return [case for case in layers.cases(device, grids.SCALING) if case.cell == "LSTM" and device == "cpu"]
