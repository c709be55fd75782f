"""`rnnfast doctor`: what is installed, and whether each back end runs and gives the right answers."""

import platform
from importlib.metadata import PackageNotFoundError, version

import torch
from llvmlite import binding
from torch import nn

import rnnfast

PACKAGES = ("rnnfast", "torch", "numba", "numpy", "numba-cuda", "keras", "pandas", "bokeh")
CELLS = ("LSTM", "GRU", "RNN")
T, B, I, H = 12, 5, 7, 40
TOLERANCE = {"cpu": 1e-5, "cuda": 1e-2}  # of each tensor's largest value. A GPU may round operands to TF32


def run() -> bool:
    """Prints the report. True if every answer was right and came from a kernel of ours."""
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(", ".join(map(_installed, PACKAGES)))
    print(f"CPU: {binding.get_host_cpu_name()}, {torch.get_num_threads()} thread(s)")
    healthy = [_check(cell, "cpu") for cell in CELLS]
    if not torch.cuda.is_available():
        print("GPU: none that torch can use" + ("" if torch.version.cuda else "; this build of torch has no CUDA"))
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.total_memory / 2**30:.0f} GiB"
        print(f"GPU {index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {size}, CUDA {torch.version.cuda}")
        healthy += [_check(cell, f"cuda:{index}") for cell in CELLS]
    print("All checks passed." if all(healthy) else "Some checks did not pass.")
    return all(healthy)


def _installed(package: str) -> str:
    try:
        # Only torch itself names its build, such as +cu130, which says what extra to install.
        return f"{package} {torch.__version__ if package == 'torch' else version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


def _check(cell: str, device: str) -> bool:
    """Compares the output and every gradient with those of torch's own layer in float64."""
    with torch.random.fork_rng(()):
        torch.default_generator.manual_seed(0)
        ours, theirs, x = getattr(rnnfast, cell)(I, H), getattr(nn, cell)(I, H), torch.randn(T, B, I)
    theirs.load_state_dict(ours.state_dict())
    try:
        results = zip(_results(ours.to(device), x.to(device)), _results(theirs.double(), x.double()), strict=True)
        error = float(torch.stack([(a - b).abs().max() / b.abs().max() for a, b in results]).max())
        ran = rnnfast.explain(ours, x.to(device))
    except Exception as failure:  # the report goes on, whatever a broken installation raises
        print(f"  {cell:4}  FAILED  {type(failure).__name__}: {failure}", flush=True)
        return False
    right = error <= TOLERANCE[torch.device(device).type]
    verdict = "WRONG" if not right else "NO KERNEL" if "torch, because" in ran else "ok"
    print(f"  {cell:4}  {verdict}  error {error:.0e}  {ran}", flush=True)
    return verdict == "ok"


def _results(layer: nn.Module, x: torch.Tensor) -> list[torch.Tensor]:
    x = x.clone().requires_grad_()
    y = layer(x)[0]
    return [t.detach().cpu() for t in (y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]))]
