"""One of torch's layers, exported and run in ONNX Runtime on as many threads as torch has."""

import io
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.harness.measure import Contender, Ran
from rnnfast.compare import Answer

NAME = "ONNX Runtime"


def start(model: bytes) -> tuple[Any, Ran]:
    """A session."""
    import onnxruntime  # which a GPU run does not need

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # By default its threads spin for so long after a turn that they would slow the next contender's.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    return onnxruntime.InferenceSession(model, options), Ran(f"{NAME} {onnxruntime.__version__}")


def contender(layer: nn.Module, x: Tensor) -> Contender:
    model = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(layer, (x,), model, input_names=["x"], dynamo=False)  # type: ignore[arg-type]
    (session, ran), feed = start(model.getvalue()), {"x": x.numpy()}

    def answer() -> Answer:
        return dict(zip(("output", "h", "c"), map(torch.from_numpy, session.run(None, feed)), strict=False))

    return Contender(ran, lambda: session.run(None, feed), answer, traced=False)
