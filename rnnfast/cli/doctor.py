"""`rnnfast doctor`: what is installed, and whether each back end runs and gives the right answers."""

import platform
from functools import partial
from importlib.metadata import PackageNotFoundError, version

import torch
from llvmlite import binding
from torch import nn

import rnnfast
from rnnfast import compare

PACKAGES = ("rnnfast", "torch", "numba", "numpy", "numba-cuda", "keras", "pandas", "bokeh")
CELLS = ("LSTM", "GRU", "RNN")
T, B, I, H = 12, 5, 7, 40


def run() -> bool:
    """Prints the report. True if every answer was right and came from a kernel of ours."""
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(", ".join(map(_installed, PACKAGES)))
    healthy = []
    for device, name in devices().items():
        print(name)
        healthy += [_check(cell, device) for cell in CELLS]
    if not torch.cuda.is_available():
        print("GPU: none that torch can use" + ("" if torch.version.cuda else "; this build of torch has no CUDA"))
    print("All checks passed." if all(healthy) else "Some checks did not pass.")
    return all(healthy)


def devices() -> dict[str, str]:
    """Each device that torch can use, with a line about it."""
    found = {"cpu": f"CPU: {binding.get_host_cpu_name()}, {torch.get_num_threads()} thread(s)"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.total_memory / 2**30:.0f} GiB"
        found[f"cuda:{index}"] = (
            f"GPU {index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {size}, CUDA {torch.version.cuda}"
        )
    return found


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
        ours, x = getattr(rnnfast, cell)(I, H), torch.randn(T, B, I)
        _, exact = compare.twins(ours, getattr(nn, cell)(I, H))
        work = compare.Workload("training", torch.randn(T, B, H))

    def answer(layer: nn.Module, x: torch.Tensor) -> compare.Answer:
        x = x.clone().requires_grad_()
        return work.answer(layer, partial(layer, x), x=x)()

    try:
        error = compare.difference(answer(ours.to(device), x.to(device)), answer(exact, x.double())).error
        ran = rnnfast.explain(ours, x.to(device))
    except Exception as failure:  # the report goes on, whatever a broken installation raises
        print(f"  {cell:4}  FAILED  {type(failure).__name__}: {failure}", flush=True)
        return False
    right = error <= compare.tolerance(x.dtype, device)
    verdict = "WRONG" if not right else "NO KERNEL" if compare.handed_over(ran) else "ok"
    print(f"  {cell:4}  {verdict}  error {error:.0e}  {ran}", flush=True)
    return verdict == "ok"
