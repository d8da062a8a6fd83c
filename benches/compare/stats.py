"""Medians, quartiles and paired ratios."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Spread:
    """A median, between the first and third quartile."""

    low: float
    median: float
    high: float


def quantile(values: Sequence[float], share: float) -> float:
    """Interpolates between neighbours. With no values there is no quantile: it is NaN."""
    if not values:
        return math.nan
    ordered = sorted(values)
    place = share * (len(ordered) - 1)
    below, above = ordered[math.floor(place)], ordered[math.ceil(place)]
    return below + (above - below) * (place % 1)


def spread(values: Sequence[float]) -> Spread | None:
    """Leaves out rounds that gave no value, because no request succeeded."""
    known = [value for value in values if math.isfinite(value)]
    return Spread(*(quantile(known, share) for share in (0.25, 0.5, 0.75))) if known else None


def divide(a: float, b: float) -> float:
    return a / b if b else math.nan


def paired_ratio(ours: Sequence[float], theirs: Sequence[float]) -> Spread | None:
    """Divides round by round, so that what slowed a whole round cancels out."""
    if not ours or not theirs:
        return None
    return spread([divide(a, b) for a, b in zip(ours, theirs, strict=True)])
