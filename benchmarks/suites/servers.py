"""The peers of a frozen layer. Each is a function that takes x again, from the state that its last call left.

Their ONNX graph is written directly, with a state per layer. Torch's export would add slices and joins that slow them.
"""

import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness.measure import Ran
from benchmarks.suites import onnx_runtime

Server = tuple[Ran, Callable[[], Any]]
_ONNX_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}


def graph(layer: nn.RNNBase, x: Tensor, carries: bool) -> bytes:
    """Takes x and gives y. If it `carries`, each further input is a state, and so is each further output."""
    from onnx import TensorProto, helper, numpy_helper

    def described(name: str, *shape: int) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    kind, hidden, (steps, batch, _) = layer.mode, layer.hidden_size, x.shape
    constants, nodes, states, source = {"axis": np.array([1])}, [], list[str](), "x"
    for k, weights in enumerate(layer.all_weights):
        w, r, *biases = (
            tensor.detach().unflatten(0, (-1, hidden))[_ONNX_GATES[kind]].flatten(0, 1) for tensor in weights
        )
        constants |= {f"w{k}": w[None].numpy(), f"r{k}": r[None].numpy(), f"b{k}": torch.cat(biases)[None].numpy()}
        own = [f"{name}{k}" for name in "hc"[: 1 + (kind == "LSTM")] if carries]
        inputs, outputs = [source, f"w{k}", f"r{k}", f"b{k}", "", *own], [f"y{k}", *(f"next {name}" for name in own)]
        options: dict[str, Any] = {"linear_before_reset": 1} if kind == "GRU" else {}
        source, states = "y" if k == layer.num_layers - 1 else f"x{k + 1}", states + own
        nodes.append(helper.make_node(kind, inputs, outputs, hidden_size=hidden, **options))
        nodes.append(helper.make_node("Squeeze", [f"y{k}", "axis"], [source]))
    whole = helper.make_graph(
        nodes,
        kind,
        [described("x", *x.shape), *(described(name, 1, batch, hidden) for name in states)],
        [described("y", steps, batch, hidden), *(described(f"next {name}", 1, batch, hidden) for name in states)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return helper.make_model(whole, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def quantised(model: bytes) -> bytes:
    """With `reduce_range`, without which its sums saturate on AVX2. That has no effect on its speed."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        before.write_bytes(model)
        logging.disable(logging.WARNING)  # its advice to simplify the graph first
        try:
            quantize_dynamic(before, after, reduce_range=True)
        finally:
            logging.disable(logging.NOTSET)
        return after.read_bytes()


def in_onnx_runtime(model: bytes, x: Tensor) -> Server:
    session, ran = onnx_runtime.start(model)
    feed = {given.name: np.zeros(given.shape, np.float32) for given in session.get_inputs()[1:]}
    states, outputs = list(feed), [result.name for result in session.get_outputs()]
    feed["x"] = x.numpy()

    def call() -> np.ndarray:
        y, *after = session.run(outputs, feed)
        feed.update(zip(states, after, strict=True))
        return y

    return ran, call


def in_openvino(model: bytes, x: Tensor) -> Server:
    """As a stateful model on the request's own tensors, which spares it its Python wrapper's conversions."""
    import openvino
    from openvino.passes import MakeStateful, Manager

    core = openvino.Core()
    network = core.read_model(model)
    if pairs := list(zip(network.get_parameters()[1:], network.get_results()[1:], strict=True)):
        passes = Manager()
        passes.register_pass(MakeStateful(pairs))
        passes.run_passes(network)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # otherwise it takes bfloat16 where the processor has that
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # which would also bind the other contenders
    }
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    frames, given, y = x.numpy(), request.get_input_tensor().data, request.get_output_tensor().data
    infer = super(openvino.InferRequest, request).infer

    def call() -> np.ndarray:
        given[...] = frames
        infer({}, True, False)
        return y.copy()

    return Ran(f"OpenVINO {openvino.__version__.partition('-')[0]}"), call


def in_torch(layer: nn.Module, x: Tensor, carries: bool) -> Callable[[], Tensor]:
    state = None

    def call() -> Tensor:
        nonlocal state
        y, after = layer(x, state)
        state = after if carries else None
        return y

    return call


def quantize_dynamic(layer: nn.Module) -> nn.Module:
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))[0]
