"""The saved model: one safetensors file, laid out as docs/forecast-model.md describes.

Every later version must load what this one writes, and forecast the same from it. A change to the fields, to the
network or to how windows are scaled needs a new VERSION and a way to read the old one.
"""

import hashlib
import json
from collections.abc import Hashable, Mapping
from dataclasses import asdict, replace
from importlib.metadata import version
from itertools import compress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
import torch

from rnnfast.forecast.data.covariates import Covariates
from rnnfast.forecast.data.panel import Panel, Track
from rnnfast.forecast.data.spacing import Spacing
from rnnfast.forecast.files.output import writing
from rnnfast.forecast.model.calibration import Calibration
from rnnfast.forecast.model.fitted import Fitted
from rnnfast.forecast.model.layout import Layout
from rnnfast.forecast.model.train import Check
from rnnfast.forecast.settings import Settings, check, default_device

FORMAT, VERSION = "rnnfast.forecaster", 2


class ModelFileError(ValueError):
    """A file is not a saved forecaster, is damaged, or comes from a newer version."""


def save(fitted: Fitted, path: str | PathLike[str]) -> None:
    layout, panel = fitted.layout, fitted.panel
    tracks = [panel.tracks[name].recent(layout.settings.history) for name in layout.names]
    extras = [track.covariates for track in tracks if track.covariates is not None]
    arrays = {f"network/{name}": tensor.cpu().numpy() for name, tensor in fitted.network.state_dict().items()}
    untrained = np.full(2 + layout.covariates.width(layout.covariates.names), np.nan)
    arrays |= {
        "widening": fitted.calibration.widening,
        "checks": np.array(fitted.checks, np.float64).reshape(-1, 3),
        "series/moments": np.stack([layout.moments.get(name, untrained) for name in layout.names]),
        "series/signed": np.array([name in layout.signed for name in layout.names]),
        "series/starts": np.array([track.start for track in tracks], np.int64),
        "series/lengths": np.array([len(track.values) for track in tracks], np.int64),
        "series/values": np.concatenate([track.values for track in tracks]),
        "series/pace": np.concatenate([track.pace for track in tracks]),
        "series/times": np.concatenate([_integers(track.times) for track in tracks]),
    }
    if extras:
        arrays |= {
            "covariates/lengths": np.array([len(extra) for extra in extras], np.int64),
            "covariates/values": np.concatenate(extras),
            "covariates/times": np.concatenate([_integers(extra.index) for extra in extras]),
        }
    description = {
        "settings": {name: value for name, value in asdict(layout.settings).items() if name != "device"},
        "covariates": asdict(layout.covariates),
        "spacing": asdict(panel.spacing),
        "names": layout.names,
        "context": layout.context,
        "marks_missing": layout.marks_missing,
        "cycles": layout.cycles,
        "periods": layout.periods,
        "legacy": layout.legacy,
        "frequency": fitted.calibration.frequency,
        "naive": fitted.calibration.naive,
        "method": fitted.method,
        "dates": _dates(tracks[0].times),
    }
    text = json.dumps(description, default=lambda name: name.item() if isinstance(name, np.generic) else str(name))
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    metadata = {"format": FORMAT, "version": str(VERSION), "writer": f"rnnfast {version('rnnfast')}", "model": text}
    with writing(path) as file:
        file.write(safetensors.numpy.save(arrays, metadata | {"sha256": _digest(text, arrays)}))


def load(path: str | PathLike[str], device: str | None) -> Fitted:
    with Path(path).open("rb"):  # for the usual errors, which name the file
        pass
    try:
        with safetensors.safe_open(str(path), "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ModelFileError(f"{path} is not a saved rnnfast forecaster")
            if int(metadata["version"]) > VERSION:
                raise ModelFileError(
                    f"{path} has format version {metadata['version']}, from {metadata.get('writer')}, and this "
                    f"version reads up to {VERSION}; upgrade rnnfast"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _digest(metadata["model"], arrays) != metadata["sha256"]:
            raise ModelFileError(f"{path} is damaged: its checksum does not match")
        description = json.loads(metadata["model"])
        for older in range(int(metadata["version"]), VERSION):
            MIGRATIONS[older](description, arrays)
        fitted = _read(description, arrays, device or default_device())
    except ModelFileError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ModelFileError(f"{path} is damaged, or is not a saved rnnfast forecaster ({error})") from error
    fitted.network.to(fitted.layout.settings.device)
    return fitted


def _read(description: dict[str, Any], arrays: dict[str, np.ndarray], device: str) -> Fitted:
    def pieces(group: str, name: str) -> list[np.ndarray]:
        return np.split(arrays[f"{group}/{name}"], arrays[f"{group}/lengths"].cumsum()[:-1])

    def times(group: str) -> list[pd.Index]:
        return [_times(piece, description["dates"]) for piece in pieces(group, "times")]

    check(description["settings"])
    names, given = tuple(map(_hashable, description["names"])), description["covariates"]
    covariates = Covariates(tuple(given["past"]), tuple(given["future"]), given["categories"])
    layout = Layout(
        Settings(**description["settings"], device=device),
        covariates,
        names,
        description["context"],
        description["marks_missing"],
        tuple(description["cycles"]),
        {name: row for name, row in zip(names, arrays["series/moments"], strict=True) if not np.isnan(row[0])},
        frozenset(compress(names, arrays["series/signed"])),
        tuple(description["periods"]),
        description["legacy"],
    )
    extras: list[Any] = [None] * len(names)
    if covariates.names:
        extras = list(map(pd.DataFrame, pieces("covariates", "values"), times("covariates")))
    columns = arrays["series/starts"].tolist(), pieces("series", "values"), times("series"), pieces("series", "pace")
    tracks = dict(zip(names, map(Track, *columns, extras), strict=True))

    with torch.device("meta"):  # takes no memory and no random numbers
        network = layout.network().eval()
    weights = {name.removeprefix("network/"): array for name, array in arrays.items() if name.startswith("network/")}
    network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()}, assign=True)
    checks = [Check(int(step), score, loss if step else None) for step, score, loss in arrays["checks"].tolist()]
    panel = Panel(tracks, _spacing(description["spacing"]), covariates)
    calibration = Calibration(arrays["widening"], description["frequency"], description["naive"])
    return Fitted(layout, network, calibration, panel, checks, description["method"])


def _from_1(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    description |= {"periods": [], "legacy": True, "frequency": 1, "naive": 0, "method": "Trained a new network"}
    arrays["series/signed"] = np.ones(len(description["names"]), bool)


MIGRATIONS = {1: _from_1}  # each brings a file's contents, in place, to the next version


def _spacing(saved: dict[str, Any]) -> Spacing:
    if "weekdays" in saved:  # format 1
        week = saved["weekdays"] if "0" in saved["weekdays"] else ""
        return Spacing(saved["unit"], saved["size"], week, (saved["day_of_month"],), skips_holidays=bool(week))
    return replace(Spacing(**saved), days_of_month=tuple(saved["days_of_month"]))


def _digest(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(array.astype(array.dtype.newbyteorder("<")).tobytes())
    return digest.hexdigest()


def _hashable(name: Any) -> Hashable:
    return tuple(map(_hashable, name)) if isinstance(name, list) else name


def _dates(times: pd.Index) -> dict[str, str | None] | None:
    """What it takes to make `_integers(times)` dates again. A zone that has no name keeps its last offset."""
    if not isinstance(times, pd.DatetimeIndex):
        return None
    zone = getattr(times.tz, "key", None) or getattr(times.tz, "zone", None) or times[-1].strftime("%z")
    return {"unit": times.unit, "zone": "UTC" if zone == "+0000" else zone or None}


def _integers(times: pd.Index) -> np.ndarray:
    """Dates as microseconds since 1970: in UTC if they have a zone."""
    return times.to_numpy("datetime64[us]" if isinstance(times, pd.DatetimeIndex) else None).astype(np.int64)


def _times(integers: np.ndarray, dates: dict[str, Any] | None) -> pd.Index:
    if dates is None:
        return pd.Index(integers)
    times = pd.DatetimeIndex(integers.astype("datetime64[us]")).as_unit(dates["unit"])
    return times.tz_localize("UTC").tz_convert(dates["zone"]) if dates["zone"] else times
