"""The bootstrap over documents that every table of losses shares, and the short form of a table for a paper."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from workbench.errors import InvalidValue, check_int

_RESAMPLES = 1000
_FEWEST_DOCUMENTS, _FEWEST_TOKENS = 5, 30  # With less, a bootstrap's interval is far too narrow.


def resampled_totals(documents: np.ndarray, values: np.ndarray, seed: int) -> np.ndarray:
    """The column sums of ``values`` (row, column), and below them those over documents drawn with replacement.

    The first column counts tokens. Too little text gives one row of NaN in place of the draws.
    """
    distinct, owner = np.unique(documents, return_inverse=True)
    if (count := len(distinct)) < _FEWEST_DOCUMENTS or values[:, 0].sum() < _FEWEST_TOKENS:
        return np.vstack([values.sum(0), np.full(values.shape[1], np.nan)])
    sums, dice = np.zeros((count, values.shape[1])), np.random.default_rng(seed)
    np.add.at(sums, owner, values)
    draws = (np.bincount(dice.integers(count, size=count), minlength=count) @ sums for _ in range(_RESAMPLES))
    return np.vstack([values.sum(0), *draws])


def with_intervals(metrics: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each metric's value and the ends of its 95% interval, from its rows for ``resampled_totals``."""
    columns: dict[str, np.ndarray] = {}
    for name, metric in metrics.items():
        low, high = np.percentile(metric[1:], (2.5, 97.5), axis=0)
        columns |= {name: metric[0], f"{name}_low": low, f"{name}_high": high}
    return columns


def compact(table: pd.DataFrame, digits: int = 3) -> pd.DataFrame:
    """A table for a paper, in which each value and its interval are one cell, such as ``0.440 [0.391, 0.502]``.

    Args:
        table: Any table that has columns such as ``gain``, ``gain_low`` and ``gain_high``.
        digits: How many digits follow the decimal point.
    """
    if not isinstance(table, pd.DataFrame):
        raise InvalidValue(f"table={table!r:.80} is no DataFrame; give a table, such as scores.summary().")
    digits, short = check_int("digits", digits, 0), table.copy()

    def cell(value: float, low: float, high: float) -> str:
        interval = "" if np.isnan(low) else f" [{low:z.{digits}f}, {high:z.{digits}f}]"
        return "" if np.isnan(value) else f"{value:z.{digits}f}{interval}"

    for name in table.columns:
        if {f"{name}_low", f"{name}_high"} <= set(table.columns):
            short[name] = list(map(cell, table[name], short.pop(f"{name}_low"), short.pop(f"{name}_high")))
    return short.round(digits)
