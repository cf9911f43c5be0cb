"""Drawing primitives in metres, and color sampling."""

import colorsys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from PIL import Image, ImageDraw

Color = tuple[int, int, int]
Range = tuple[float, float]
DrawFunction = Callable[["Pen", Random], None]


def sample_color(
    rng: Random, hue: Range = (0, 1), saturation: Range = (0.5, 0.85), value: Range = (0.5, 0.92)
) -> Color:
    """Sample a color uniformly from HSV ranges. The default ranges give a saturated color."""
    red, green, blue = colorsys.hsv_to_rgb(*(rng.uniform(*span) for span in (hue, saturation, value)))
    return int(255 * red), int(255 * green), int(255 * blue)


def scale_brightness(color: Color, factor: float) -> Color:
    red, green, blue = (min(255, int(channel * factor)) for channel in color)
    return red, green, blue


@dataclass(frozen=True)
class Pen:
    """Draws upright shapes at one distance. Points are x, y in metres from `origin`, with y upwards."""

    image: Image.Image
    origin: tuple[float, float]  # in pixels
    scale: float  # pixels per metre

    def draw_polygon(self, color: Color, *points: float) -> None:
        ImageDraw.Draw(self.image).polygon(self._to_pixels(points), color)

    def draw_line(self, color: Color, width: float, *points: float) -> None:
        ImageDraw.Draw(self.image).line(self._to_pixels(points), color, max(1, round(width * self.scale)))

    def draw_rectangle(
        self, color: Color, left: float, bottom: float, right: float, top: float, radius: float = 0
    ) -> None:
        draw = ImageDraw.Draw(self.image)
        corners = self._to_pixels((left, top, right, bottom))
        if radius:
            draw.rounded_rectangle(corners, int(radius * self.scale), color)
        else:
            draw.rectangle(corners, color)

    def draw_disc(self, color: Color, x: float, y: float, radius: float) -> None:
        ImageDraw.Draw(self.image).circle(self._to_pixels((x, y))[0], radius * self.scale, color)

    def draw_ring(self, color: Color, x: float, y: float, radius: float, width: float) -> None:
        center = self._to_pixels((x, y))[0]
        stroke = max(1, round(width * self.scale))
        ImageDraw.Draw(self.image).circle(center, radius * self.scale, outline=color, width=stroke)

    def _to_pixels(self, points: Sequence[float]) -> list[tuple[int, int]]:
        return [
            (round(self.origin[0] + x * self.scale), round(self.origin[1] - y * self.scale))
            for x, y in zip(points[::2], points[1::2], strict=True)
        ]
