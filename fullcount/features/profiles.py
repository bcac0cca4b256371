"""A column's distribution in a few bins. A model keeps these, to tell how far new rows drift."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from fullcount.engine.kernels.columns import cast, is_present
from fullcount.engine.kernels.hash_table import count_values
from fullcount.errors import quote
from fullcount.features.columns import Column
from fullcount.features.matching import Matcher

_BINS, _MOST_TOKENS, _LONGEST_TOKEN = 10, 30, 100
# So that nothing of a single row is stored: the rows for a token, and for any figure of numbers.
_FEWEST_TOKEN_ROWS, _FEWEST_NUMBERS, _LEAST_TOKEN_SHARE = 5, 20, 0.005

# Numbers with NaN where missing, or tokens.
Values: TypeAlias = np.ndarray | pa.Array


def profiled_values(column: Column, batch: pa.RecordBatch) -> Values:
    """A list counts by its length. Times always move on, so only their gaps count."""
    values, lengths = column.values(batch)
    if column.is_list:
        width = column.width or 0
        return (is_present(values).reshape(-1, width).sum(1) if lengths is None else lengths) * 1.0
    if column.meaning in ("date", "time"):
        return np.where(is_present(values), 0, np.nan)
    return column.tokens(values) if column.meaning == "string" else column.numbers(values)


def stored_profiles(columns: Iterable[Column], rows: pa.RecordBatch) -> dict[str, Any]:
    return {
        column.name: {"type": column.type, "is_list": column.is_list, "profile": vars(profile)}
        for column in columns
        for profile in [Profile.of(profiled_values(column, rows))]
    }


class Drift(NamedTuple):
    """`distance` is the share of rows that would have to change bins. Chance gives `noise`."""

    distance: float
    noise: float
    description: str


@dataclass(frozen=True)
class Profile:
    """Of numbers divided at `edges`, or of the commonest `tokens` and then all others.

    `shares` has each of those bins' share of the `rows`, and lastly the share that is missing.
    """

    rows: int
    shares: Sequence[float]
    edges: Sequence[float] | None = None
    tokens: Sequence[str] | None = None

    @classmethod
    def of(cls, values: Values) -> "Profile":
        is_numeric = isinstance(values, np.ndarray)
        edges, tokens = (_edges(values), None) if is_numeric else (None, _common_tokens(values))
        shares = cls(0, (), edges, tokens)._shares_of(values)  # noqa: SLF001
        return cls(len(values), shares.round(6).tolist(), edges, tokens)

    def drift(self, values: Values) -> Drift:
        usual, found = np.array(self.shares), self._shares_of(values)
        # Twice what two samples of one distribution differ by on average.
        variances = usual * (1 - usual) * (1 / max(1, self.rows) + 1 / max(1, len(values)))
        noise = float(np.sqrt(variances * 2 / math.pi).sum())
        return Drift(float(np.abs(found - usual).sum() / 2), noise, self._described(usual, found))

    def _shares_of(self, values: Values) -> np.ndarray:
        if self.edges is not None:
            others = len(self.edges)
            bins = np.where(np.isnan(values), -1, np.searchsorted(self.edges, values))
        else:
            others, known = len(self.tokens or ()), pa.array(self.tokens, pa.string())
            bins = np.where(is_present(values), Matcher(known)(values, True, others), -1)
        return np.bincount(bins % (others + 2), minlength=others + 2) / max(1, len(values))

    def _described(self, usual: np.ndarray, found: np.ndarray) -> str:
        """The set of rows whose share changed most."""
        places = np.arange(len(usual))
        sets = {"missing": places == places[-1]}
        if self.edges is None:
            names = [*map(quote, self.tokens or ()), "rare or new values"]
            sets |= {name: places == at for at, name in enumerate(names)}
        for at, edge in enumerate(self.edges or ()):
            sets[f"above {edge:,.6g}"] = (places > at) & (places < places[-1])
            sets[f"below {edge:,.6g}"] = places <= at
        name = max(sets, key=lambda name: round(abs((found - usual)[sets[name]].sum()), 4))
        now, then = found[sets[name]].sum(), usual[sets[name]].sum()
        return f"{now:.0%} are {name}, against {then:.0%} in training"


def _edges(numbers: np.ndarray) -> list[float]:
    """Each lies midway between a decile and a neighbour, so that no value falls on one."""
    numbers = np.sort(numbers[np.isfinite(numbers)])
    if len(numbers) < _FEWEST_NUMBERS or len(distinct := np.unique(numbers)) < 2:
        return []
    deciles = distinct.searchsorted(numbers[np.arange(1, _BINS) * len(numbers) // _BINS])
    places, counts = np.unique(deciles, return_counts=True)
    # A value that many rows have gets a bin of its own.
    below = np.union1d(places, places[counts > 1] - 1).clip(0, len(distinct) - 2)
    return np.unique(distinct[below] / 2 + distinct[below + 1] / 2).tolist()


def _common_tokens(values: pa.Array) -> list[str]:
    if not len(present := values.filter(pa.array(is_present(values)))):
        return []
    tokens, counts = count_values([present])
    least = max(_FEWEST_TOKEN_ROWS, _LEAST_TOKEN_SHARE * len(values))
    common = np.flatnonzero(counts >= least)
    texts = cast(tokens.take(common), pa.large_binary()).to_pylist()
    ranked = sorted(zip(-counts[common], texts, strict=True))
    kept = (text.decode(errors="replace") for _, text in ranked if len(text) <= _LONGEST_TOKEN)
    return list(dict.fromkeys(text for text in kept if text.strip()))[:_MOST_TOKENS]


def profiled_scores(scores: np.ndarray, classes: Sequence[object], positive: int) -> Values:
    """An amount, the positive class's probability, or which of several classes is predicted."""
    if len(classes) > 2:
        return pa.array(map(str, classes), pa.string()).take(scores.argmax(axis=1))
    return (scores[:, positive if classes else 0] if scores.ndim > 1 else scores).astype(float)
