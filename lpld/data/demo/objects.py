"""The objects of the demo, in side view. Each is drawn from x = 0, with its base at y = 0."""

from dataclasses import dataclass
from random import Random

from lpld.data.demo.pen import Color, DrawFunction, Pen, sample_color, scale_brightness

TYRE = (24, 24, 28)
METAL = (176, 180, 188)
GLASS = (168, 212, 232)
WHITE = (244, 244, 238)
RED = (208, 36, 40)
AMBER = (255, 214, 110)


def _draw_wheels(pen: Pen, radius: float, *positions: float) -> None:
    for x in positions:
        pen.draw_disc(TYRE, x, radius, radius)
        pen.draw_disc(METAL, x, radius, 0.45 * radius)


def _sample_skin_color(rng: Random) -> Color:
    return sample_color(rng, (0.05, 0.09), (0.3, 0.55), (0.5, 0.98))


def draw_car(pen: Pen, rng: Random) -> None:
    paint = sample_color(rng) if rng.random() < 0.85 else WHITE
    rear = rng.uniform(0.15, 0.65)  # where the cabin starts
    pen.draw_polygon(paint, rear, 1.0, rear + 0.45, 1.7, 2.25, 1.7, 2.85, 1.0)
    pen.draw_polygon(GLASS, rear + 0.25, 1.1, rear + 0.55, 1.57, 2.17, 1.57, 2.57, 1.1)
    pen.draw_line(paint, 0.12, 1.6, 1.0, 1.6, 1.65)
    pen.draw_rectangle(paint, 0, 0.3, 3.6, 1.08, radius=0.24)
    pen.draw_rectangle(scale_brightness(paint, 0.7), 0.1, 0.3, 3.5, 0.48)
    pen.draw_rectangle(AMBER, 3.35, 0.72, 3.58, 0.9)
    pen.draw_rectangle(RED, 0.02, 0.72, 0.18, 0.92)
    _draw_wheels(pen, 0.38, 0.8, 2.8)


def draw_truck(pen: Pen, rng: Random) -> None:
    cab = sample_color(rng)
    cargo = sample_color(rng, saturation=(0, 0.5), value=(0.7, 0.95))
    pen.draw_rectangle(TYRE, 0.1, 0.45, 4.4, 0.85)
    pen.draw_rectangle(cargo, 0, 0.85, 3.1, 3.1)
    for rib in range(1, 5):
        pen.draw_line(scale_brightness(cargo, 0.72), 0.08, 0.62 * rib, 1.0, 0.62 * rib, 2.95)
    pen.draw_polygon(cab, 3.22, 0.5, 3.22, 2.3, 4.15, 2.3, 4.6, 1.45, 4.6, 0.5)
    pen.draw_polygon(GLASS, 3.5, 1.5, 3.5, 2.12, 4.05, 2.12, 4.38, 1.5)
    _draw_wheels(pen, 0.46, 0.7, 1.7, 3.85)


def draw_bus(pen: Pen, rng: Random) -> None:
    paint = sample_color(rng, (0, 0.16), (0.75, 0.95), (0.8, 0.98))
    pen.draw_rectangle(paint, 0, 0.35, 6, 2.7, radius=0.3)
    pen.draw_rectangle(WHITE, 0, 1.0, 6, 1.2)
    for window in range(5):
        pen.draw_rectangle((44, 70, 96), 0.3 + 0.95 * window, 1.45, 1.05 + 0.95 * window, 2.35)
    pen.draw_rectangle(GLASS, 5.1, 0.6, 5.75, 2.35)
    _draw_wheels(pen, 0.46, 1.2, 4.3)


def draw_person(pen: Pen, rng: Random) -> None:
    coat = sample_color(rng)
    trousers = sample_color(rng, value=(0.12, 0.4))
    stride = rng.uniform(0.2, 0.42)
    for side in (-1, 1):
        pen.draw_line(trousers, 0.27, 0.6 + 0.13 * side, 1.15, 0.6 + stride * side, 0.04)
        pen.draw_line(scale_brightness(coat, 0.8), 0.2, 0.6 + 0.26 * side, 1.85, 0.6 + 0.5 * side, 1.1)
    pen.draw_rectangle(coat, 0.28, 1.0, 0.92, 1.98, radius=0.15)
    pen.draw_disc(sample_color(rng, (0.04, 0.12), value=(0.1, 0.5)), 0.58, 2.26, 0.28)
    pen.draw_disc(_sample_skin_color(rng), 0.63, 2.19, 0.24)


def draw_cyclist(pen: Pen, rng: Random) -> None:
    frame = sample_color(rng, value=(0.8, 1))
    shirt = sample_color(rng)
    for x in (0.52, 1.88):
        pen.draw_ring(TYRE, x, 0.52, 0.52, 0.15)
    pen.draw_line(frame, 0.12, 0.52, 0.52, 0.9, 1.1, 1.7, 1.1, 1.15, 0.52, 0.52, 0.52)
    pen.draw_line(frame, 0.12, 1.88, 0.52, 1.65, 1.4)
    pen.draw_line(sample_color(rng, value=(0.12, 0.4)), 0.24, 0.85, 1.35, 1.3, 1.05, 1.1, 0.45)
    pen.draw_line(shirt, 0.48, 0.85, 1.3, 1.25, 2.0)
    pen.draw_line(shirt, 0.18, 1.25, 1.9, 1.7, 1.4)
    pen.draw_disc(frame, 1.4, 2.26, 0.27)
    pen.draw_disc(_sample_skin_color(rng), 1.45, 2.15, 0.21)


def draw_sign(pen: Pen, rng: Random) -> None:
    pen.draw_line(METAL, 0.16, 0.7, 0, 0.7, 1.8)
    style = rng.randrange(3)
    if style == 0:
        pen.draw_polygon(RED, 0, 1.6, 1.4, 1.6, 0.7, 2.9)
        pen.draw_polygon(AMBER, 0.34, 1.8, 1.06, 1.8, 0.7, 2.48)
    elif style == 1:
        pen.draw_disc(RED, 0.7, 2.2, 0.7)
        pen.draw_disc(WHITE, 0.7, 2.2, 0.44)
    else:
        pen.draw_disc((28, 84, 200), 0.7, 2.2, 0.7)
        pen.draw_rectangle(WHITE, 0.25, 2.06, 1.15, 2.34)


def draw_cone(pen: Pen, rng: Random) -> None:
    pen.draw_polygon(sample_color(rng, (0.04, 0.08), (0.8, 0.95), (0.9, 1)), 0, 0, 0.7, 0, 0.35, 1)
    pen.draw_polygon(WHITE, 0.13, 0.36, 0.57, 0.36, 0.5, 0.56, 0.2, 0.56)


def draw_planter(pen: Pen, rng: Random) -> None:
    for x in (0.4, 0.8, 1.2):
        pen.draw_disc(sample_color(rng, (0.24, 0.36), value=(0.35, 0.6)), x, rng.uniform(0.55, 0.8), 0.4)
    pen.draw_rectangle(sample_color(rng, (0.05, 0.1), (0.1, 0.4), (0.5, 0.7)), 0.1, 0, 1.5, 0.45)


@dataclass(frozen=True)
class ObjectType:
    draw: DrawFunction
    length: float  # the longer side, in metres
    frequency: float


CLASSES = {
    "car": ObjectType(draw_car, 3.6, 0.36),
    "person": ObjectType(draw_person, 2.55, 0.27),
    "truck": ObjectType(draw_truck, 4.6, 0.13),
    "cyclist": ObjectType(draw_cyclist, 2.55, 0.11),
    "sign": ObjectType(draw_sign, 2.9, 0.08),
    "bus": ObjectType(draw_bus, 6.0, 0.05),
}
DISTRACTORS = (ObjectType(draw_cone, 1.0, 0.5), ObjectType(draw_planter, 1.6, 0.5))
