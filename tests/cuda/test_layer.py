"""The host's side of a call: launches, streams, threads, strides and chunks."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from emulator import cublas
from emulator.backend import STREAM, forget_kernels
from rnnfast import engine
from rnnfast.backends import cuda as backend
from rnnfast_kernels.cell.builtin import builtin
from rnnfast_kernels.cuda.runtime import layer as layer_module
from rnnfast_kernels.problem import Problem, Strides
from tests import compare

from .targets import only

TF32 = compare.TOLERANCES["tf32"]


@pytest.mark.parametrize(("inputs", "products"), [(5, 2), (65, 3)])
def test_a_pass_is_one_launch_on_torchs_stream(emulated, inputs, products):
    layer = emulated.layer("lstm", inputs, 91, bidirectional=True)
    x, _ = emulated.inputs(layer, 6, 3)
    layer(x[:2])
    emulated.driver.launches.clear()
    cublas.calls.clear()
    layer(x)[0].sum().backward()
    *launches, sums = emulated.driver.launches
    assert sums.name == "rnnfast_sums"
    assert [launch.name for launch in launches] == ["rnnfast_lstm_cluster_forward", "rnnfast_lstm_cluster_backward"]
    assert all(launch.stream == STREAM and launch.grid[1] == 2 for launch in launches)
    assert len(cublas.calls) == 2 * products  # for each direction, the weight gradients and a wide input product


def test_a_narrow_batch_first_input_is_read_in_place(emulated):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    layer, seen = emulated.layer("lstm", 5, 64, batch_first=True, dtype=torch.bfloat16), set()
    x, hx = emulated.inputs(layer, 3, 4)
    emulated.check("block", layer, x, hx, geometry={"inputs": 5})
    with only("block", inputs=5), Watch():
        layer(x, hx)
    assert seen <= {"empty_strided", "new_empty"}


def test_each_gpu_loads_its_own_kernels(emulated):
    """The stand-in refuses a kernel in any context but the one that loaded it."""
    emulated.become(count=2)
    layer = emulated.layer("lstm", 3, 13).requires_grad_(False)
    x, _ = emulated.inputs(layer, 2, 3)
    expected, problem = layer(x)[0], Problem(builtin("lstm"), "float32", 2, 3, (3,), 13)
    for index in (1, 0, 1):
        outputs = [torch.empty(shape) for shape in problem.output_shapes().flat()]
        program = next(backend.programs(problem, torch.device("cuda", index), True))
        program.forward([Strides(9, 3)])([x, *layer.parameters()], outputs)
        assert torch.equal(outputs[0], expected)
    assert int(emulated.driver.cuCtxGetDevice()[1]) == 0


def test_packed_input(target):
    layer = target.layer("gru", 4, 30, bidirectional=True)
    x, hx = target.inputs(layer, 4, 5)
    target.check("block", layer, pack_padded_sequence(x, [2, 4, 1, 4, 3], enforce_sorted=False), hx)


def test_backward_runs_in_a_thread_that_has_no_context(emulated):
    layer = emulated.layer("lstm", 3, 13, dtype=torch.float64)
    loss = layer(emulated.inputs(layer, 2, 3)[0])[0].sum()
    expected = torch.autograd.grad(loss, layer.weight_hh_l0, retain_graph=True)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(torch.autograd.grad, loss, layer.weight_hh_l0).result()[0], expected[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["block", "step"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda y, h, c: y.sum(),
        lambda y, h, c: y.permute(2, 0, 1).contiguous().cumsum(0).sum(),
        lambda y, h, c: h.sum(),
        lambda y, h, c: c[0].sum(),
        lambda y, h, c: y.mul_(3).sum() + h.mul_(2).sum() + c.mul_(2).sum(),
    ],
    ids=["expanded", "permuted", "only h", "only c", "changed in place"],
)
def test_any_loss_on_the_outputs(target, dtype, loss):
    layer = target.layer("lstm", 3, 64, bidirectional=True, dtype=dtype)
    x, _ = target.inputs(layer, 3, 2)

    def gradients():
        y, (h, c) = layer(x)
        return torch.autograd.grad(loss(y, h, c), list(layer.parameters()))

    found = gradients()
    with engine.reference_only():
        layer, x = layer.double(), x.double()
        for got, want in zip(found, gradients(), strict=True):
            compare.assert_close("gradient", got, want, TF32 if dtype == torch.float32 else compare.TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["block", "step"])
def test_each_gradient_is_the_same_without_the_others_and_from_an_unaligned_one(target, dtype):
    layer = target.layer("lstm", 3, 64, bidirectional=True, dtype=dtype)
    x, (h, c) = target.inputs(layer, 3, 2)
    leaves, upstream = [x, c, layer.bias_hh_l0_reverse], torch.randn(3 * 2 * 128 + 1).to(x)[1:].view(3, 2, 128)
    layer.requires_grad_(False)

    def gradients(wanted, upstream):
        for leaf in leaves:
            leaf.requires_grad_(any(leaf is other for other in wanted))
        return torch.autograd.grad(layer(x, (h, c))[0], wanted, upstream)

    for leaf, expected in zip(leaves, gradients(leaves, upstream.clone()), strict=True):
        assert torch.equal(gradients([leaf], upstream)[0], expected)


def test_strided_and_unaligned_tensors(target):
    layer = target.layer("lstm", 3, 64)
    x, (h, c) = target.inputs(layer, 6, 3)

    def unaligned(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)

    for parameter in layer.parameters():
        parameter.data = unaligned(parameter.data)
    layer.weight_ih_l0.data = layer.weight_ih_l0.data.T.contiguous().T
    target.check("block", layer, x[::2], (unaligned(h), c[:, :1].expand_as(c)))


@pytest.mark.parametrize(("hidden", "dtype"), [(13, torch.float32), (91, torch.float32), (13, torch.float64)])
def test_inference_projects_its_input_in_chunks(target, monkeypatch, hidden, dtype):
    monkeypatch.setattr(layer_module, "CHUNK_BYTES", 2 * 2 * 3 * (4 * hidden + 16) * dtype.itemsize)  # two steps
    forget_kernels()
    layer = target.layer("lstm", 65, hidden, bidirectional=True, recurrent_dropout=0.3, zoneout=0.3, dtype=dtype)
    x, _ = target.inputs(layer.requires_grad_(False), 5, 3)
    mask = torch.rand(5, 3, device=x.device) > 0.2
    found = []
    for _ in range(2):
        layer(x, mask=mask)
        cublas.calls.clear()
        torch.manual_seed(1)
        y, (h, c) = layer(x, mask=mask)
        found.append((torch.cat([y.flatten(), h.flatten(), c.flatten()]), len(cublas.calls)))
        monkeypatch.setattr(layer_module, "CHUNK_BYTES", 2**28)
        forget_kernels()
    (chunked, more), (whole, fewer) = found
    compare.assert_close("outputs", chunked, whole, TF32 if dtype == torch.float32 else compare.TOLERANCES[dtype])
    assert target.real or more - fewer == 2 * 2  # three input products per direction, not one


@pytest.mark.gpu
def test_lengths_and_packing_never_wait_for_the_gpu(gpu):
    layer = gpu.layer("lstm", 5, 250)
    (x, _), lengths = gpu.inputs(layer, 15, 4), [15, 9, 9, 1]
    packed, mask = pack_padded_sequence(x, lengths), torch.rand(15, 4) > 0.5
    for mode in ("default", "error"):  # the first calls build and check the kernels
        torch.cuda.set_sync_debug_mode(mode)
        try:
            for y in (layer(packed)[0].data, layer(x, lengths=lengths, mask=mask)[0]):
                y.sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_second_gpu_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    gpu.device = torch.device("cuda", 1)
    layer = gpu.layer("lstm", 5, 45)
    gpu.check("grid", layer, *gpu.inputs(layer, 4, 11))
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [250, 500])
def test_side_streams_and_graph_capture(gpu, hidden):
    layer = gpu.layer("lstm", 5, hidden).requires_grad_(False)
    x, _ = gpu.inputs(layer, 15, 40)
    expected, stream, graph = layer(x)[0], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    static = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would run ahead of the copy
        static.copy_(x)
        aside = layer(static)[0]
    stream.synchronize()
    assert torch.equal(aside, expected)

    with torch.cuda.graph(graph, stream=stream), engine.logging_to(log := []):
        captured = layer(static)[0]
    assert "CUDA" in log[0]
    graph.replay()
    static.copy_(x.flip(0))
    graph.replay()
    compare.assert_close("output", captured, layer(x.flip(0))[0], TF32)


@pytest.mark.gpu
def test_offsets_past_32_bits(gpu):
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GB of free memory")
    layer = gpu.layer("lstm", 4, 256)
    x, _ = gpu.inputs(layer, 600, 4096)  # 2.5e9 gate gradients, and 3.8e9 saved values
    found = []
    for rows in (x, x[:, -8:].clone()):
        y = layer(rows.requires_grad_())[0]
        found.append((y[:, -8:].detach().clone(), torch.autograd.grad(y.sum(), rows)[0][:, -8:]))
    for name, got, want in zip(("output", "gradient of x"), *found, strict=True):
        compare.assert_close(name, got, want, TF32)
