"""Plots as inline SVG, coloured by the page's style sheet. A plotting library takes too long to import."""

import math
from collections.abc import Callable, Sequence
from html import escape

import numpy as np

WIDTH, HEIGHT = 520, 220
LEFT, RIGHT, ABOVE, BELOW = 62, 16, 12, 40
MOST_POINTS = 400
MARKED_POINTS = 40
HUES = 8


def hue(component: int) -> str:
    return f"hue{component % HUES}"


def line(
    x: Sequence[float],
    y: Sequence[float],
    x_label: str,
    y_label: str,
    chosen: int | None = None,
    logarithmic: bool = False,
) -> str:
    """Over the whole numbers `x`, with a ring around the point at position `chosen`."""
    shown = np.unique(np.linspace(0, len(x) - 1, MOST_POINTS).round().astype(int))
    xs, ys = np.asarray(x, float)[shown], np.asarray(y, float)[shown]
    x_ticks = [tick for tick in _ticks(xs[0], xs[-1]) if tick == int(tick) and xs[0] <= tick <= xs[-1]]
    ys = np.log10(ys) if logarithmic else ys
    y_ticks = _ticks(ys.min(), ys.max(), least_step=int(logarithmic))
    y_labels = [f"1e{tick:.0f}" for tick in y_ticks] if logarithmic else _labels(y_ticks)
    across = _scale(xs[0], xs[-1], LEFT + 8, WIDTH - RIGHT)
    up = _scale(y_ticks[0], y_ticks[-1], HEIGHT - BELOW, ABOVE)
    parts = [_text((LEFT + WIDTH) / 2, HEIGHT - 4, x_label, "middle")]
    for tick, label in zip(y_ticks, y_labels, strict=True):
        parts.append(f'<path class="grid" d="M{LEFT} {up(tick):.1f}H{WIDTH - RIGHT + 8}"/>')
        parts.append(_text(LEFT - 6, up(tick) + 4, label, "end"))
    for tick in x if chosen is not None and len(x) <= 12 else x_ticks:
        parts.append(_text(across(tick), HEIGHT - BELOW + 17, f"{tick:,.0f}", "middle"))
    points = list(zip(across(xs).tolist(), up(ys).tolist(), strict=True))
    parts.append(f'<path class="line" d="{_path(points)}"/>')
    if len(points) <= MARKED_POINTS:
        parts += map(_dot, points)
    if chosen is not None:
        parts.append(_dot((across(x[chosen]), up(y[chosen])), 'r="8" class="ring"'))
    return _svg(WIDTH, HEIGHT, f"{y_label} by {x_label}", "".join(parts), 'class="plot hue0"')


def profile(low: np.ndarray, high: np.ndarray, description: str) -> str:
    """A component along one mode: steps that reach from zero to the extremes of each stretch of rows."""
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    up = _scale(low.min(), high.max(), 99, 1)
    over, under = (
        "".join(f"V{y:.0f}h{h}" for y in up(ys).tolist()) for ys, h in ((high, 1), (low[::-1], -1))
    )
    shape = f'<path class="area" d="M0 {up(0):.0f}{over}{under}Z"/>'
    zero = f'<path class="grid" d="M0 {up(0):.0f}H{len(low)}"/>'
    return _svg(len(low), 100, description, shape + zero, 'class="profile" preserveAspectRatio="none"')


def heat_map(values: np.ndarray, row_label: str, column_label: str) -> str:
    rows, columns = values.shape
    side, margin = min(44.0, 400 / max(rows, columns)), 44
    strengths = np.abs(values) / (np.abs(values).max() or 1)
    parts = [_text(margin + columns * side / 2, 12, column_label, "middle")]
    turned = _text(-margin - rows * side / 2, 12, row_label, "middle")
    parts.append(f'<g transform="rotate(-90)">{turned}</g>')
    every = math.ceil(16 / side)
    parts += [_text(margin + (j + 0.5) * side, 36, str(j), "middle") for j in range(0, columns, every)]
    parts += [_text(36, margin + (i + 0.5) * side + 4, str(i), "end") for i in range(0, rows, every)]
    for (i, j), value in np.ndenumerate(values):
        parts.append(
            f'<rect x="{margin + j * side:.1f}" y="{margin + i * side:.1f}" width="{side - 1:.1f}" '
            f'height="{side - 1:.1f}" rx="2" fill-opacity="{0.05 + 0.95 * strengths[i, j]:.2f}">'
            f"<title>{i}, {j}: {value:.4g}</title></rect>"
        )
    width, height = (round(margin + max(count * side, 64)) for count in (columns, rows))
    description = f"{row_label} by {column_label}"
    return _svg(width, height, description, "".join(parts), f'class="heat hue0" width="{width}"')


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


def _path(points: list[tuple[float, float]]) -> str:
    return "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in points)


def _dot(point: tuple[float, float], attributes: str = 'r="3"') -> str:
    return f'<circle cx="{point[0]:.1f}" cy="{point[1]:.1f}" {attributes}/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(width: int, height: int, description: str, content: str, attributes: str) -> str:
    label = f'role="img" aria-label="{escape(description)}"'
    return f'<svg viewBox="0 0 {width} {height}" {label} {attributes}>{content}</svg>'
