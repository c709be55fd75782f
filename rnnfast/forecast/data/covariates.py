"""Columns that inform a forecast without being forecast."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from rnnfast.forecast.errors import DataError, listing

MOST_CATEGORIES = 32


@dataclass(frozen=True)
class Covariates:
    """`past` columns are known up to the forecast's origin, and `future` ones beyond it.

    They are encoded as numbered float columns, the past ones first. Text takes a 0/1 column per category.
    """

    past: tuple[str, ...] = ()
    future: tuple[str, ...] = ()
    categories: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def named(cls, past: Sequence[str], future: Sequence[str]) -> Self:
        past, future = ((names,) if isinstance(names, str) else tuple(names) for names in (past, future))
        chosen = cls(past, future)
        if len(set(chosen.names)) < len(chosen.names) or not all(isinstance(name, str) for name in chosen.names):
            raise ValueError(f"covariates must be column names, each given once; got {listing(chosen.names)}")
        return chosen

    @property
    def names(self) -> tuple[str, ...]:
        return self.past + self.future

    def width(self, names: Sequence[str]) -> int:
        return sum(len(self.categories.get(name, [name])) for name in names)

    def of(self, *parts: Any) -> Self:
        """With the categories that the parts of the data have."""
        for part in parts:
            check_columns(part, self.names)
        data = {name: pd.concat([part[name] for part in parts]) for name in self.names}
        text = [name for name in self.names if not is_numeric_dtype(data[name].infer_objects())]
        categories = {name: sorted(data[name].dropna().astype(str).unique()) for name in text}
        if many := [name for name, found in categories.items() if not 0 < len(found) <= MOST_CATEGORIES]:
            raise DataError(f"the covariate {listing(many)} must be numbers, or text of up to {MOST_CATEGORIES} kinds")
        return replace(self, categories=categories)

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        """(rows, width), with NaN for a missing value or column."""
        parts = [np.empty((len(frame), 0))]
        for name, column in frame.reindex(columns=self.names).items():
            if name in self.categories:
                matches = column.astype(str).to_numpy()[:, None] == np.array(self.categories[str(name)], object)
                if len(new := column[column.notna().to_numpy() & ~matches.any(axis=1)]):
                    raise _unknown(name, new.iloc[0], self.categories[str(name)])
                parts.append(np.where(column.isna().to_numpy()[:, None], np.nan, matches))
            else:
                parts.append(floats(column)[:, None])
                if np.isinf(parts[-1]).any():
                    raise DataError(f"the covariate {listing([name])} has an infinite value")
        return np.hstack(parts)

    def check_seen(self, seen: np.ndarray) -> None:
        """Refuses a category of a future covariate that stands beside no value, given which columns ever do."""
        for index, name in enumerate(self.names):
            if name in self.future and name in self.categories:
                kinds, own = np.array(self.categories[name]), seen[self.width(self.names[:index]) :]
                if not (own := own[: len(kinds)]).all():
                    raise _unknown(name, kinds[~own][0], kinds[own])


def _unknown(name: Hashable, category: object, known: Iterable[str]) -> DataError:
    return DataError(
        f"the covariate {listing([name])} has the category {listing([category])}, which training did not see, so its "
        f"effect is unknown; use one of {listing(known)}"
    )


def check_columns(data: Any, names: Sequence[Hashable]) -> None:
    if absent := [name for name in names if name not in getattr(data, "columns", ())]:
        raise DataError(f"the data lacks the covariate column {listing(absent)}")


def floats(column: pd.Series) -> np.ndarray:
    if column.dtype.kind not in "cmM":
        try:
            return pd.to_numeric(column).to_numpy(np.float64, na_value=np.nan)
        except (TypeError, ValueError):
            pass
    raise DataError(f"column {listing([column.name])} is not numeric; make it the index if it holds times, or drop it")
