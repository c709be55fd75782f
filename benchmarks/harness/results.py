"""Measurements as data: one small JSON file per suite and machine."""

import datetime
import json
import os
import platform
import re
import timeit
import tomllib
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import cpuinfo  # type: ignore[import-untyped]
import torch
from llvmlite import binding

from benchmarks import ROOT
from rnnfast.compare import OURS

FOLDER = ROOT / "benchmarks" / "results"
HELD_TO = os.environ.get("ATEN_CPU_CAPABILITY")  # an older instruction set, as in `make bench-avx2`
MEMORY_KEPT = "MALLOC_TRIM_THRESHOLD_" in os.environ  # by the allocator, as in `make bench-kept`


class Label(NamedTuple):
    """Names a row within its suite."""

    dtype: str
    cell: str
    mode: str  # "training" or "inference", or how a frozen layer is served
    case: str  # a shape, an option or a configuration

    def __str__(self) -> str:
        return " ".join(self)


class Entry(NamedTuple):
    """One contender's measurements."""

    ms: float  # median of single calls
    spread: float  # their interquartile range over the median
    error: float | None = None  # largest against float64, relative to the tensor's scale
    peak_mib: float | None = None
    ran: str = ""
    handed_over: bool = False
    gflops: float | None = None
    p99_ms: float | None = None


class Row(NamedTuple):
    """A case's entries by contender or, with none, why it has no measurement."""

    label: Label
    entries: dict[str, Entry]
    failure: str | None = None
    unable: Mapping[str, str] = {}  # the peers that cannot run it, each with its error

    def speedup(self, peer: str) -> float:
        return self.entries[peer].ms / self.entries[OURS].ms


class Environment(NamedTuple):
    """The conditions of a run. Nothing here identifies a host or a user."""

    device: str  # "cpu" or "cuda"
    hardware: str
    threads: int
    versions: dict[str, str]
    date: str
    sgemm_gflops: int | None = None  # on a CPU

    @classmethod
    def detect(cls, device: str) -> "Environment":
        processor = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
        instructions = "held to " * bool(HELD_TO) + torch.backends.cpu.get_cpu_capability()
        hardware = f"{processor} ({binding.get_host_cpu_name()}, {instructions}{', freed memory kept' * MEMORY_KEPT})"
        project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]  # it may not be installed
        versions = {"rnnfast": project["version"], "torch": str(torch.__version__), "numba": metadata.version("numba")}
        if device == "cuda":
            hardware = torch.cuda.get_device_name()
            versions |= {
                "numba-cuda": metadata.version("numba-cuda"),
                "CUDA": str(torch.version.cuda),
                "cuDNN": str(torch.backends.cudnn.version()),
            }
        versions["Python"] = platform.python_version()
        today, sgemm = datetime.date.today().isoformat(), _sgemm_gflops() if device == "cpu" else None
        return cls(device, hardware, torch.get_num_threads(), versions, today, sgemm)

    @property
    def machine(self) -> str:
        if self.device == "cuda":
            return self.hardware
        return f"{self.hardware}, {self.threads} thread{'s' * (self.threads > 1)}"

    @property
    def software(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.versions.items())


class Results(NamedTuple):
    """One run of one suite."""

    suite: str
    environment: Environment
    rows: list[Row]

    def save(self, folder: Path) -> Path:
        """Replaces this machine's file in one step. A row takes one line, so that a diff shows what moved."""
        name = "-".join(re.findall("[a-z0-9]+", f"{self.suite} {self.environment.machine}".lower()))
        rows = ",\n".join(json.dumps(_row_to_json(row)) for row in self.rows)
        environment = json.dumps(self.environment._asdict())
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"{name}.draft"
        draft.write_text(f'{{"suite": "{self.suite}",\n"environment": {environment},\n"rows": [\n{rows}\n]}}\n')
        return draft.replace(folder / f"{name}.json")


def load(folder: Path) -> list[Results]:
    """Every run in `folder`: those under default conditions and on more threads first, then the newer."""
    runs = []
    for path in sorted(folder.glob("*.json")):
        data = json.loads(path.read_bytes())
        runs.append(Results(data["suite"], Environment(**data["environment"]), list(map(_row_from_json, data["rows"]))))
    return sorted(runs, key=lambda run: _strength(run.environment), reverse=True)


def _strength(environment: Environment) -> tuple[bool, int, str]:
    return not re.search("held to|memory kept", environment.hardware), environment.threads, environment.date


def _sgemm_gflops(size: int = 1024) -> int:
    """The best rate of torch's and of NumPy's BLAS: either can be far the slower on another maker's processor."""
    a = torch.randn(size, size)
    b = a.clone()
    products = (lambda: a @ b, lambda: a.numpy() @ b.numpy())
    return round(2e-9 * size**3 / min(min(timeit.repeat(product, number=1, repeat=20)) for product in products))


def _row_to_json(row: Row) -> dict[str, Any]:
    def brief(entry: Entry) -> dict[str, Any]:
        fields = {key: value for key, value in entry._asdict().items() if value is not None and value is not False}
        return {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in fields.items()}

    entries = {name: brief(entry) for name, entry in row.entries.items()}
    fields = {"entries": entries, "failure": row.failure, "unable": row.unable}
    return row.label._asdict() | {name: value for name, value in fields.items() if value}


def _row_from_json(data: dict[str, Any]) -> Row:
    entries = {name: Entry(**fields) for name, fields in data.get("entries", {}).items()}
    return Row(Label(*(data[field] for field in Label._fields)), entries, data.get("failure"), data.get("unable", {}))
