import runpy
import types
from pathlib import Path


def load(name):
    """By its path, since other distributions install a package called `examples`."""
    return types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py")))
