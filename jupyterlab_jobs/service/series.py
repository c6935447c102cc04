"""A chart's line in bounded memory. Thinning it keeps every peak, trough and gap."""

from __future__ import annotations

from typing import Any, NamedTuple

_MOST_BUCKETS = 400


class _Point(NamedTuple):
    number: int
    x: float | None
    y: float | None


class Series:
    def __init__(self) -> None:
        self._buckets: list[list[_Point]] = []
        self._width = 1
        self._last = _Point(0, None, None)
        self.has_steps = True  # Every point has an x, and none is before the one it follows.

    def add(self, x: float | None, y: float | None) -> None:
        count = self._last.number
        self.has_steps &= x is not None and (self._last.x is None or x >= self._last.x)
        self._last = point = _Point(count + 1, x, y)
        if count % self._width:
            self._buckets[-1].append(point)
            if len(self._buckets[-1]) > 32:
                self._buckets[-1] = _extremes(self._buckets[-1])
            return
        if len(self._buckets) == _MOST_BUCKETS:
            pairs = zip(self._buckets[::2], self._buckets[1::2], strict=True)
            self._buckets = [_extremes(first + second) for first, second in pairs]
            self._width *= 2
        self._buckets.append([point])

    def line(self, *, by_step: bool) -> dict[str, Any]:
        """Without steps, points are numbered from 1."""
        points = [point for bucket in self._buckets for point in _extremes(bucket)]
        points += [self._last] * (points[-1] is not self._last)
        return {
            "x": [point.x if by_step else point.number for point in points],
            "y": [point.y for point in points],
            "count": self._last.number,
        }


def _extremes(points: list[_Point]) -> list[_Point]:
    if len(points) <= 2:
        return points
    finite = sorted((point for point in points if point.y is not None), key=lambda p: p.y or 0)
    gaps = [point for point in points if point.y is None]
    return sorted({*finite[:1], *finite[-1:], *gaps[:1]})
