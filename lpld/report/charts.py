"""Line charts and heat maps as inline SVG. The browser renders the text, so names may be in any script."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from markupsafe import Markup, escape

from lpld.analysis.comparison import SOURCE_MODEL_NAME
from lpld.report.colors import GRAY, LINE_COLORS, apply_colormap, get_text_color

WIDTH = 340
HEIGHT = 240
PLOT_LEFT = 54
PLOT_TOP = 10
PLOT_BOTTOM = 200
DASH_PATTERNS = ("none", "7 3", "2 2")
MAX_MARKERS = 25  # per line
MAX_TICK_INTERVALS = 6
COLORBAR_STEPS = 19


class LineStyle(NamedTuple):
    color: str
    dashes: str = "none"


BASELINE_STYLE = LineStyle(GRAY, "4 3")


class Line(NamedTuple):
    name: str
    style: LineStyle
    points: Sequence[tuple[float, float]]
    errors: Sequence[float | None] = ()  # the half length of each point's error bar


class Axis(NamedTuple):
    title: str
    ticks: Mapping[float, str]  # the lowest and highest are the axis limits

    def create_transform(self, start: float, end: float) -> Callable[[float], float]:
        """The map from data coordinates to the SVG coordinates `start` to `end`."""
        low, high = min(self.ticks), max(self.ticks)
        return lambda value: start + (end - start) * (value - low) / (high - low)


class ColorScale(NamedTuple):
    low: float
    high: float
    logarithmic: bool = False
    number_format: str = ",.0f"

    def get_color(self, value: float) -> str:
        low, high, value = map(math.log if self.logarithmic else float, (self.low, self.high, value))
        return apply_colormap((value - low) / (high - low) if high > low else 0.5)


class Panel(NamedTuple):
    title: str
    svg: Markup
    legend: Mapping[str, LineStyle] = {}


def create_element(tag: str, *children: str, **attributes: object) -> Markup:
    """Escapes everything but `Markup`. `class_` becomes `class`, and `text_anchor` becomes `text-anchor`."""
    attribute_text = ""
    for key, value in attributes.items():
        value = round(value, 1) if isinstance(value, float) else value
        attribute_text += f' {key.strip("_").replace("_", "-")}="{escape(value)}"'
    return Markup(f"<{tag}{attribute_text}>{''.join(map(escape, children))}</{tag}>")


def get_line_style(index: int) -> LineStyle:
    """Consecutive styles also differ in their dashes, so that color is not the only cue."""
    return LineStyle(LINE_COLORS[index % len(LINE_COLORS)], DASH_PATTERNS[index % len(DASH_PATTERNS)])


def assign_line_styles(names: Sequence[str]) -> dict[str, LineStyle]:
    """Source models get BASELINE_STYLE."""
    other_names = [name for name in names if not name.startswith(SOURCE_MODEL_NAME)]
    styles = {name: get_line_style(index) for index, name in enumerate(other_names)}
    return dict.fromkeys(names, BASELINE_STYLE) | styles


def create_numeric_axis(title: str, values: Sequence[float]) -> Axis:
    """Ticks at multiples of 1, 2 or 5 times a power of ten, which enclose the values."""
    low, high = min(values), max(values)
    if high - low <= 1e-9:
        high = low + 1
    power = 10 ** math.floor(math.log10((high - low) / 5))
    steps = [power * factor for factor in (1, 2, 5, 10)]
    step = next(step for step in steps if (high - low) / step <= MAX_TICK_INTERVALS)
    multiples = range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
    return Axis(title, {step * multiple: f"{step * multiple:,.6g}" for multiple in multiples})


def create_category_axis(title: str, categories: Sequence[object]) -> Axis:
    """Category i spans i to i + 1."""
    labels = {index + 0.5: str(category) for index, category in enumerate(categories)}
    return Axis(title, {0: "", len(categories): "", **labels})


def draw_line_chart(title: str, lines: Sequence[Line], x_axis: Axis | str, y_axis: Axis | str) -> Panel:
    """An axis that is given as a title spans zero and the data."""
    lines = [line for line in lines if line.points]
    points = [point for line in lines for point in line.points]
    if isinstance(x_axis, str):
        x_axis = create_numeric_axis(x_axis, [0, *(x for x, _ in points)])
    if isinstance(y_axis, str):
        y_axis = create_numeric_axis(y_axis, [0, *(y for _, y in points)])
    right = WIDTH - 18
    map_x = x_axis.create_transform(PLOT_LEFT, right)
    map_y = y_axis.create_transform(PLOT_BOTTOM, PLOT_TOP)

    elements = [
        create_element("path", d=f"M{PLOT_LEFT} {map_y(tick):.1f}H{right}", stroke="#e5e7eb")
        for tick in y_axis.ticks
    ]
    for line in lines:
        color, dashes = line.style
        coordinates = " ".join(f"{map_x(x):.1f},{map_y(y):.1f}" for x, y in line.points)
        stroke = {"stroke": color, "stroke_width": 2, "stroke_dasharray": dashes, "fill": "none"}
        elements.append(
            create_element("polyline", create_element("title", line.name), points=coordinates, **stroke)
        )
        for (x, y), error in zip(line.points, line.errors, strict=False):
            if error:
                path = f"M{map_x(x):.1f} {map_y(y - error):.1f}m-3 0h6h-3V{map_y(y + error):.1f}m-3 0h6"
                elements.append(create_element("path", d=path, stroke=color, fill="none"))
        if len(line.points) <= MAX_MARKERS:
            for x, y in line.points:
                tooltip = create_element("title", f"{line.name}: {y:.4g}")
                elements.append(
                    create_element("circle", tooltip, cx=map_x(x), cy=map_y(y), r=2.5, fill=color)
                )
    legend = {line.name: line.style for line in lines}
    return Panel(title, _draw_axes(title, x_axis, y_axis, right, elements), legend)


def draw_heat_map(
    title: str,
    cells: Mapping[tuple[int, int], float],
    x_axis: Axis,
    y_axis: Axis,
    scale: ColorScale,
    annotate: bool = False,
) -> Panel:
    """Cell (i, j) spans i to i + 1 on the x axis and j to j + 1 on the y axis."""
    right = WIDTH - 60
    map_x = x_axis.create_transform(PLOT_LEFT, right)
    map_y = y_axis.create_transform(PLOT_BOTTOM, PLOT_TOP)
    overlap = 0.3  # hides antialiasing seams between cells
    size = {"width": map_x(1) - map_x(0) + overlap, "height": map_y(0) - map_y(1) + overlap}
    elements = _draw_colorbar(scale, right + 8)
    for (i, j), value in cells.items():
        text = format(value, scale.number_format)
        color = scale.get_color(value)
        tooltip = create_element("title", text)
        elements.append(create_element("rect", tooltip, x=map_x(i), y=map_y(j + 1), fill=color, **size))
        if annotate:
            center = {"x": map_x(i + 0.5), "y": map_y(j + 0.5) + 4}
            elements.append(create_element("text", text, fill=get_text_color(color), **center))
    return Panel(title, _draw_axes(title, x_axis, y_axis, right, elements))


def _draw_colorbar(scale: ColorScale, left: float) -> list[Markup]:
    height = (PLOT_BOTTOM - PLOT_TOP) / COLORBAR_STEPS
    elements = []
    for step in range(COLORBAR_STEPS):
        color = apply_colormap(1 - step / (COLORBAR_STEPS - 1))
        elements.append(
            create_element("rect", x=left, y=PLOT_TOP + step * height, width=8, height=height, fill=color)
        )
    middle = math.sqrt(scale.low * scale.high) if scale.logarithmic else (scale.low + scale.high) / 2
    labels = {PLOT_TOP + 8: scale.high, (PLOT_TOP + PLOT_BOTTOM) / 2 + 4: middle, PLOT_BOTTOM: scale.low}
    for y, value in labels.items():
        text = format(value, scale.number_format)
        elements.append(create_element("text", text, x=left + 11, y=y, text_anchor="start"))
    return elements


def _draw_axes(title: str, x_axis: Axis, y_axis: Axis, right: float, content: Sequence[Markup]) -> Markup:
    """The complete SVG: `content` with the axes, tick labels and axis titles."""
    map_x = x_axis.create_transform(PLOT_LEFT, right)
    map_y = y_axis.create_transform(PLOT_BOTTOM, PLOT_TOP)
    spines = f"M{PLOT_LEFT} {PLOT_TOP}V{PLOT_BOTTOM}H{right}"
    elements = [*content, create_element("path", d=spines, stroke="#9ca3af", fill="none")]
    for tick, label in x_axis.ticks.items():
        elements.append(create_element("text", label, x=map_x(tick), y=PLOT_BOTTOM + 15))
    for tick, label in y_axis.ticks.items():
        elements.append(create_element("text", label, x=PLOT_LEFT - 5, y=map_y(tick) + 4, text_anchor="end"))
    rotation = f"translate(11 {(PLOT_TOP + PLOT_BOTTOM) / 2}) rotate(-90)"
    return create_element(
        "svg",
        *elements,
        create_element("text", x_axis.title, x=(PLOT_LEFT + right) / 2, y=HEIGHT - 6),
        create_element("text", y_axis.title, transform=rotation),
        viewBox=f"0 0 {WIDTH} {HEIGHT}",
        class_="chart",
        text_anchor="middle",
        role="img",
        aria_label=f"{title}: {y_axis.title} against {x_axis.title}",
    )
