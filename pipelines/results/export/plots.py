"""Plots as inline SVG, coloured by the page's style sheet. A plotting library takes too long to import.

Places are percentages of the plot's own size. So a narrow screen squeezes the lines, and not the text.
"""

import math
from collections.abc import Callable, Sequence
from html import escape

import numpy as np

from pipelines.results.export.sampling import spread

MOST_POINTS = 400
MARKED_POINTS = 40
MOST_TICKS = 7
GOLDEN_ANGLE = 137.508  # steps of it never come back to a hue, and keep neighbours far apart


def hue(component: int) -> str:
    return (
        f"--hue:hsl({(212 + component * GOLDEN_ANGLE) % 360:.0f} 58% {(48, 48, 48, 62, 36)[component % 5]}%)"
    )


def line(y: Sequence[float], x_label: str, y_label: str, logarithmic: bool = False) -> str:
    """Over 1, 2, 3..."""
    shown = spread(len(y), MOST_POINTS)
    ticks = {
        tick - 1: f"{tick:,.0f}" for tick in _ticks(1, len(y)) if tick == int(tick) and 1 <= tick <= len(y)
    }
    return _plot(shown, np.asarray(y, float)[shown], ticks, x_label, y_label, logarithmic)


def choices(x: Sequence[int], y: Sequence[float], x_label: str, y_label: str, chosen: int) -> str:
    """At equal steps whatever the values of `x`, with a ring around the point at position `chosen`."""
    every = math.ceil(len(x) / MOST_TICKS)
    ticks: dict[float, str] = {place: f"{x[place]:,}" for place in range(chosen % every, len(x), every)}
    return _plot(np.arange(len(x)), np.asarray(y, float), ticks, x_label, y_label, chosen=chosen)


def _plot(
    xs: np.ndarray,
    ys: np.ndarray,
    x_ticks: dict[float, str],
    x_label: str,
    y_label: str,
    logarithmic: bool = False,
    chosen: int | None = None,
) -> str:
    ys = np.log10(ys) if logarithmic else ys
    y_ticks = _ticks(ys.min(), ys.max(), least_step=int(logarithmic))
    y_labels = [f"1e{tick:.0f}" for tick in y_ticks] if logarithmic else _labels(y_ticks)
    across, up = _scale(xs[0], xs[-1], 3, 98), _scale(y_ticks[0], y_ticks[-1], 100, 0)
    parts = [_level(up(tick), label) for tick, label in zip(y_ticks, y_labels, strict=True)]
    parts += [_text(across(tick), 100, label, "middle", 17) for tick, label in x_ticks.items()]
    points = list(zip(across(xs).tolist(), up(ys).tolist(), strict=True))
    parts += [_text(50, 100, x_label, "middle", 34), _stretched(_path("line", points))]
    if len(points) <= MARKED_POINTS:
        parts += map(_dot, points)
    if chosen is not None:
        parts.append(_dot(points[chosen], 'r="8" class="ring"'))
    return _svg("plot", f"{y_label} by {x_label}", "".join(parts), y_labels)


def profile(low: np.ndarray, high: np.ndarray, first: str, last: str, description: str) -> str:
    """A component along one mode: a band between the extremes of each stretch of rows."""
    labels, up = [f"{high.max():.3g}", f"{low.min():.3g}"], _scale(low.min(), high.max(), 100, 0)
    across = np.linspace(0, 100, len(low)).tolist()
    over, under = (list(zip(across, up(ys).tolist(), strict=True)) for ys in (high, low))
    band = _path("line", over) if over == under else _path("line band", over + under[::-1])
    parts = [_level(0, labels[0]), _level(100, labels[1]), _stretched(band)]
    parts += [_text(0, 100, first, "start", 15), _text(100, 100, last, "end", 15)]
    return _svg("profile", description, "".join(parts), labels)


def structure(shares: np.ndarray, description: str) -> str:
    """A thin stacked bar for each row. Each component is painted over the later ones, up to its own top."""
    tops, parts = np.rint(100 - 100 * np.cumsum(shares, axis=1)).astype(int), []
    for k in reversed(np.flatnonzero(shares.any(axis=0)).tolist()):
        starts = np.flatnonzero(np.diff(tops[:, k], prepend=-1))
        steps = zip(tops[starts, k].tolist(), np.diff(starts, append=len(tops)).tolist(), strict=True)
        parts.append(
            f'<path style="{hue(k)}" d="M0 100{"".join(f"V{y}h{width}" for y, width in steps)}V100Z"/>'
        )
    label = f'role="img" aria-label="{escape(description)}"'
    return (
        f'<svg class="structure" {label} viewBox="0 0 {len(tops)} 100" preserveAspectRatio="none">'
        f"{''.join(parts)}</svg>"
    )


def _ticks(low: float, high: float, least_step: int = 0) -> list[float]:
    """A few round numbers that enclose the range."""
    if high - low <= 1e-9 * abs(high):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if abs(high) > 1e-300 else (0, 1)
    power = 10.0 ** math.floor(math.log10(max(high - low, 1e-300) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if 5 * power * factor >= high - low)
    step = max(step, least_step)
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _labels(ticks: list[float]) -> list[str]:
    """With the fewest digits that show the step between them."""
    largest, step = max(map(abs, ticks)), ticks[1] - ticks[0]
    last = math.floor(math.log10(step * 1.001))
    if 1e-3 <= largest < 1e6:
        return [f"{tick:,.{max(-last, 0)}f}" for tick in ticks]
    return [f"{tick:.{math.floor(math.log10(largest)) - last + 1}g}" for tick in ticks]


def _scale(low: float, high: float, start: float, stop: float) -> Callable:
    if high == low:
        return lambda value: 0 * value + (start + stop) / 2
    return lambda value: start + (value - low) / (high - low) * (stop - start)


def _path(style: str, points: list[tuple[float, float]]) -> str:
    return f'<path class="{style}" d="M{"L".join(f"{x:.1f} {y:.1f}" for x, y in points)}"/>'


def _stretched(content: str) -> str:
    return f'<svg viewBox="0 0 100 100" preserveAspectRatio="none">{content}</svg>'


def _dot(point: tuple[float, float], attributes: str = 'r="3"') -> str:
    return f'<circle cx="{point[0]:.1f}%" cy="{point[1]:.1f}%" {attributes}/>'


def _level(y: float, label: str) -> str:
    return f'<line x2="100%" y1="{y:.1f}%" y2="{y:.1f}%"/>' + _text(0, y, label, "end", 4, -6)


def _text(x: float, y: float, text: str, anchor: str, down: int, right: int = 0) -> str:
    place = f'x="{x:.1f}%" y="{y:.1f}%" dx="{right}" dy="{down}"'
    return f'<text {place} text-anchor="{anchor}">{escape(text)}</text>'


def _svg(style: str, description: str, content: str, y_labels: list[str]) -> str:
    margin = f'style="padding-left:{max(map(len, y_labels)) + 1}ch"'
    svg = f'<svg role="img" aria-label="{escape(description)}">{content}</svg>'
    return f'<div class="{style}" {margin}>{svg}</div>'
