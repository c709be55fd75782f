"""Every private part of torch that rnnfast uses. Each is here for speed, or because torch has no public way."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

Callback = TypeVar("Callback", bound=Callable[..., Any])
_guards: Any = torch._C._dynamo.guards

# (shape, strides, dtype): half the time of `torch.empty_strided`, which a small call would notice.
empty_cpu = _guards._empty_strided_cpu
any_autocast = torch._C._is_any_autocast_enabled
cudnn_enabled = torch._C._get_cudnn_enabled
cudnn_benchmark = torch._C._get_cudnn_benchmark
# (backend, operation). The public `cudnn.rnn.fp32_precision` shares its name with a submodule, which can hide it.
float32_precision = torch._C._get_fp32_precision_getter
lerp_all = torch._foreach_lerp_
backward_pass = torch._C._current_graph_task_id
saving_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
# Outside Windows this reaches all that torch links to: its own libraries, and libc.
LIBRARY = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
is_transformed = torch._C._are_functorch_transforms_active
is_legacy_batched = _functorch.is_legacy_batchedtensor
in_dispatch_mode = _python_dispatch.is_in_torch_dispatch_mode
map_tensors = functools.partial(_pytree.tree_map_only, Tensor)


class Function(torch.autograd.Function):
    """Skips the Python part of `apply`, which costs microseconds and only serves transforms that never reach us."""

    apply = vars(torch._C._FunctionBase)["apply"]


def recogniser(tensors: Sequence[Tensor], any_rows: Sequence[int] = ()) -> Callable[..., bool] | None:
    """A native test that other tensors are just like these in all but their values and addresses.

    That takes in class, dtype, device, shape, strides, `requires_grad` and lazy flags such as a zero tensor's, and the
    thread's modes. It refuses a tensor that is given twice, so for such a list there is no test. The tensors at
    the places in `any_rows` may differ in their first size.
    """
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        return None
    sizes = [[None, *t.shape[1:]] if k in any_rows else list(t.shape) for k, t in enumerate(tensors)]
    strides = [list(tensor.stride()) for tensor in tensors]
    test = _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    return test if test(*tensors) else None


def is_lazy(tensor: Tensor) -> bool:
    """Whether its values are not the ones in its memory, if it has any."""
    return tensor._is_zerotensor() or tensor.is_neg() or _functorch.is_functorch_wrapped_tensor(tensor)


def cuda_device() -> int:
    return torch._C._cuda_getDevice()


def cuda_stream(index: int) -> int:
    """`torch.cuda.current_stream` takes several microseconds longer."""
    return torch._C._cuda_getCurrentRawStream(index)


def deterministic() -> bool:
    return torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic()


def only_grad_transforms() -> bool:
    return all(level.key() == _functorch.TransformType.Grad for level in _functorch.get_interpreter_stack())


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether jit.trace, torch.export, make_fx or a FLOP counter is on, and would miss a kernel unknown to it."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler._is_exporting_flag  # in torch 2.11, `is_exporting()` is True under torch.compile too
    if torch._C._is_tracing():
        return True
    if not in_dispatch_mode():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    modes = {type(mode).__module__ for mode in _python_dispatch._get_current_dispatch_mode_stack()}
    counted = "torch.utils.flop_counter" in modes
    return counted or get_proxy_mode() is not None or torch._guards.active_fake_mode() is not None


def in_onnx_export() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


in_onnx_export._dynamo_marked_constant = True  # type: ignore[attr-defined]  # traced, torch's function always says no


@contextlib.contextmanager
def jit_tracing_paused() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def absent_onnx_input(graph: Any) -> Any:
    value = graph.op("prim::Constant")
    value.setType(torch._C.OptionalType.ofTensor())
    return value


def traced_scan(
    body: Callable[..., Any], states: list[Tensor], sequences: list[Tensor], constants: list[Tensor]
) -> Any:
    """Torch's own scan, which `torch.export` records as one node. `body` has flat tensors, states first."""
    from torch._higher_order_ops.scan import scan_op

    return scan_op(body, states, sequences, tuple(constants))


def whole_or_eager(function: Callback) -> Callback:
    """Lets Dynamo trace `function` as part of its caller, but never start afresh in it or in anything that it calls.

    `torch.compiler.disable` would forbid both, and importing it takes a second.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def may_break_graph() -> bool:
    """Whether the Dynamo that is tracing this may leave part of the code out of its graph."""
    from torch._dynamo import symbolic_convert, utils

    return not (symbolic_convert.InstructionTranslator.current_tx().one_graph or utils._get_error_on_graph_break())


may_break_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]  # Dynamo calls it rather than tracing it


def break_graph() -> None:
    torch._dynamo.graph_break()


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The module's own tables of what runs before its `forward`, and after."""
    return module._forward_pre_hooks, module._forward_hooks


def has_hooks(module: nn.Module) -> bool:
    own, shared = module, nn.modules.module
    return bool(
        (own._forward_hooks or own._forward_pre_hooks or own._backward_hooks or own._backward_pre_hooks)
        or (shared._global_forward_hooks or shared._global_forward_pre_hooks)
        or (shared._global_backward_hooks or shared._global_backward_pre_hooks)
    )


def _references_from_a_view() -> int:
    base = torch.empty(1, device="cpu")
    before, _view = sys.getrefcount(base), base[:]
    return sys.getrefcount(base) - before


_FROM_CPP = _references_from_a_view()


def held_by_torch(tensor: Tensor) -> int:
    """How many of the references to a tensor's Python object are those of autograd or of its views."""
    return _FROM_CPP * (tensor._use_count() > 1)  # type: ignore[attr-defined]
