"""One of torch's layers, exported and run in ONNX Runtime on as many threads as torch has."""

import io
import warnings

import torch
from torch import Tensor, nn

from benchmarks.harness.measure import Contender, Ran
from rnnfast.compare import Answer

NAME = "ONNX Runtime"


def contender(layer: nn.Module, x: Tensor) -> Contender:
    import onnxruntime  # which a GPU run does not need

    model = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(layer, (x,), model, input_names=["x"], dynamo=False)  # type: ignore[arg-type]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # By default its threads spin for so long after a turn that they would slow the next contender's.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    session, feed = onnxruntime.InferenceSession(model.getvalue(), options), {"x": x.numpy()}

    def answer() -> Answer:
        return dict(zip(("output", "h", "c"), map(torch.from_numpy, session.run(None, feed)), strict=False))

    return Contender(Ran(f"{NAME} {onnxruntime.__version__}"), lambda: session.run(None, feed), answer, traced=False)
