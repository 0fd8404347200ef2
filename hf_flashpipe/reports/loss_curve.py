"""A run's losses as an SVG picture, which needs no plotting library."""

import math
from collections.abc import Mapping, Sequence

Curve = Sequence[tuple[int, float]]  # step and loss

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 640, 300, 60, 620, 36, 256
_COLOURS = ("#0072b2", "#d55e00")
_TICKS, _MOST_DOTS = 5, 50


def draw_losses(curves: Mapping[str, Curve]) -> str | None:
    """None if there is no finite loss to draw."""
    curves = {name: [point for point in curve if math.isfinite(point[1])] for name, curve in curves.items()}
    points = [point for curve in curves.values() for point in curve]
    if not points:
        return None
    steps, losses = zip(*points, strict=True)
    last, low, high = max(1, *steps), min(losses), max(losses)

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last, 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (loss - low) / (high - low or 1), 1)

    shapes = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for loss in dict.fromkeys(low + (high - low) * tick / _TICKS for tick in range(_TICKS + 1)):
        shapes.append(f'<path d="M{_LEFT} {y(loss)}H{_RIGHT}" stroke="#ddd"/>')
        shapes.append(f'<text x="{_LEFT - 8}" y="{y(loss) + 4:.1f}" text-anchor="end">{loss:.3f}</text>')
    for step in range(0, last + 1, math.ceil(last / _TICKS)):
        shapes.append(f'<text x="{x(step)}" y="{_BOTTOM + 18}" text-anchor="middle">{step}</text>')
    shapes.append(f'<text x="{x(last / 2)}" y="{_HEIGHT - 8}" text-anchor="middle">step</text>')
    for index, (name, curve) in enumerate(item for item in curves.items() if item[1]):
        colour, line = _COLOURS[index % len(_COLOURS)], " ".join(f"{x(step)},{y(loss)}" for step, loss in curve)
        shapes.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        if len(curve) <= _MOST_DOTS:
            shapes += [f'<circle cx="{x(step)}" cy="{y(loss)}" r="3" fill="{colour}"/>' for step, loss in curve]
        shapes.append(f'<text x="{_LEFT + 120 * index}" y="20" fill="{colour}">{name} loss</text>')
    size = f'width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])
