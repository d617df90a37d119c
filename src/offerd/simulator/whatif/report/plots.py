"""Plots as SVG. They are built as elements, so that no name can become markup."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from offerd.model.units import format_time

WIDTH, HEIGHT = 560, 220
LEFT, RIGHT, TOP, BOTTOM = 54, 18, 10, 26
MOST_TICKS = 7

_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 14400, 21600, 43200, 86400)


class Curve(NamedTuple):
    name: str
    colour: str
    points: Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    most: float
    step: float
    label: Callable[[float], str]

    @classmethod
    def of_numbers(cls, most: float, label: Callable[[float], str]) -> "Axis":
        step = _round_step(most / 5)
        return cls(ceil(most / step - 1e-6) * step, step, label)

    @classmethod
    def of_time(cls, most: float) -> "Axis":
        least = (most := max(most, 1)) / MOST_TICKS
        step = next((it for it in _TIME_STEPS if it >= least), _round_step(least / 86400) * 86400)
        return cls(most, step, format_time)

    def ticks(self) -> list[float]:
        return [index * self.step for index in range(floor(self.most / self.step + 1e-6) + 1)]


def add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    child = SubElement(parent, tag, {name.strip("_").replace("_", "-"): str(it) for name, it in attributes.items()})
    child.text = text
    return child


def plot(parent: Element, title: str, x_axis: Axis, y_axis: Axis, curves: Iterable[Curve], *, stacked: bool) -> None:
    svg = add(parent, "svg", viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=title)

    def x(value: float) -> float:
        return round(LEFT + value / x_axis.most * (WIDTH - LEFT - RIGHT), 1)

    def y(value: float) -> float:
        return round(HEIGHT - BOTTOM - value / y_axis.most * (HEIGHT - TOP - BOTTOM), 1)

    for tick in y_axis.ticks():
        add(svg, "line", x1=LEFT, x2=WIDTH - RIGHT, y1=y(tick), y2=y(tick))
        add(svg, "text", y_axis.label(tick), x=LEFT - 8, y=y(tick) + 4, text_anchor="end")
    for tick in x_axis.ticks():
        add(svg, "line", x1=x(tick), x2=x(tick), y1=y(0), y2=y(0) + 4)
        add(svg, "text", x_axis.label(tick), x=x(tick), y=HEIGHT - 6, text_anchor="middle")
    stack_top: Sequence[tuple[float, float]] = []
    for name, colour, points in curves:
        if stacked:
            below = stack_top or [(time, 0.0) for time, _ in points]
            stack_top = [(time, base + value) for (time, base), (_, value) in zip(below, points, strict=True)]
            points = [*stack_top, *reversed(below)]
        outline = " ".join(f"{x(time):g},{y(value):g}" for time, value in points)
        paint = {"fill" if stacked else "stroke": colour}
        add(add(svg, "polygon" if stacked else "polyline", None, points=outline, **paint), "title", name)


def _round_step(least: float) -> float:
    power = 10.0 ** floor(log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-6))
