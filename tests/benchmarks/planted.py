"""Cases that need no kernel and misbehave on request. Worker processes import them from here."""

import os
import signal
import threading
from typing import NamedTuple

import torch

from benchmarks.harness.measure import Contender, Contest, Ran
from benchmarks.harness.results import OURS, Label


class Planted(NamedTuple):
    fault: str = "none"
    device: str = "cpu"

    @property
    def label(self):
        return Label("float32", "GRU", "training", self.fault)

    def contest(self):
        x = torch.randn(8)

        def run():
            if self.fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "raise":
                raise ValueError("planted\nsecond line")

        def answer():
            if self.fault == "hang":
                threading.Event().wait()
            return {"output": -x if self.fault == "wrong" else x}

        def peer():
            if self.fault == "no peer":
                raise RuntimeError("no such instruction. Try again\nsecond line")
            return Contender(Ran("oneDNN"), x.sum, lambda: {"output": x})

        ours = Contender(Ran("CPU kernel"), run, answer)
        return Contest({OURS: ours}, lambda: {"output": x.double()}, {"torch": peer})
