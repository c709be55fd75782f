"""Benchmarks against torch.nn; docs/benchmarks.md has the method and the results."""

import contextlib
import importlib.util
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# By default both of these peers report their use over the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # OpenVINO does without what it cannot import

# A borrowed GPU machine often has a bare checkout and no network. Only an install gives kernels/ its import name,
# so a link stands in for one, here and in child processes.
if importlib.util.find_spec("rnnfast_kernels") is None:
    _links = ROOT / "build" / "uninstalled"
    _links.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (_links / "rnnfast_kernels").symlink_to("../../kernels")
    sys.path.append(str(_links))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_links)]))
