"""The background of a scene: a road across the view, in front of a pavement, trees and houses."""

from functools import cache
from random import Random

import numpy as np
from PIL import Image, ImageDraw

from lpld.data.demo.pen import Color, DrawFunction, Pen, sample_color, scale_brightness

IMAGE_SIZE = (256, 128)
SUPERSAMPLING = 3
FOCAL_LENGTH = 150  # pixels
CAMERA_HEIGHT = 4.2  # metres, like the distances below
KERB_DISTANCE = 23.0
TREES_DISTANCE = 27.0
HOUSES_DISTANCE = 31.0
SKYLINE_DISTANCE = 60.0
SKY_DISTANCE = 90.0
SPRITE_VARIANTS = 100  # of each background sprite; a variant is drawn once and cached
MARKING_COLOR = (226, 224, 212)


class Canvas:
    """A supersampled image, its depth map in metres, and the camera parameters."""

    def __init__(self, rng: Random) -> None:
        self.width, self.height = (SUPERSAMPLING * side for side in IMAGE_SIZE)
        self.focal_length = SUPERSAMPLING * FOCAL_LENGTH
        self.center = self.width * rng.uniform(0.3, 0.7)
        self.horizon = self.height * rng.uniform(0.3, 0.36)
        rows = np.arange(self.height)[:, None]
        zenith = sample_color(rng, (0.55, 0.62), (0.3, 0.65), (0.8, 0.98))
        glow = sample_color(rng, (0.05, 0.16), (0.03, 0.25), (0.95, 1))
        sky = zenith + np.subtract(glow, zenith) * np.minimum(rows / self.horizon, 1)
        ground = self.focal_length * CAMERA_HEIGHT / np.maximum(rows - self.horizon, 1)
        self.image = self._repeat_column(sky[:, None].astype(np.uint8))
        self.depth = self._repeat_column(np.minimum(ground, SKY_DISTANCE).astype(np.float32))

    def _repeat_column(self, column: np.ndarray) -> Image.Image:
        return Image.fromarray(column).resize((self.width, self.height), Image.Resampling.NEAREST)

    def project_ground_point(self, x: float, distance: float) -> tuple[float, float]:
        """Return the pixel of a point on the ground, `x` metres to the right of the camera."""
        scale = self.focal_length / distance
        return self.center + x * scale, self.horizon + CAMERA_HEIGHT * scale

    def fill_ground(self, color: Color, left: float, right: float, near: float, far: float) -> None:
        corners = ((left, near), (right, near), (right, far), (left, far))
        ImageDraw.Draw(self.image).polygon([self.project_ground_point(*corner) for corner in corners], color)

    def paste_sprite(self, sprite: Image.Image, left: int, distance: float) -> None:
        corner = (left, round(self.project_ground_point(0, distance)[1]) - sprite.height)
        self.image.paste(sprite, corner, sprite)
        self.depth.paste(distance, corner, sprite)


def draw_sprite(draw: DrawFunction, rng: Random, length: float, distance: float) -> Image.Image:
    """Draw an object of at most `length` metres as it appears at `distance`, cropped to its outline."""
    scale = SUPERSAMPLING * FOCAL_LENGTH / distance
    side = int(scale * length) + 8
    sprite = Image.new("RGBA", (side, side))
    draw(Pen(sprite, (4, side - 4), scale), rng)
    return sprite.crop(sprite.getbbox())


@cache
def _draw_cached_sprite(draw: DrawFunction, variant: int, length: float, distance: float) -> Image.Image:
    return draw_sprite(draw, Random(variant), length, distance)


def draw_background(rng: Random) -> Canvas:
    canvas = Canvas(rng)
    sky = Pen(canvas.image, (0, canvas.horizon), SUPERSAMPLING)
    for _ in range(rng.randint(0, 4)):
        x = rng.uniform(0, IMAGE_SIZE[0])
        y = rng.uniform(20, 36)
        size = rng.uniform(3, 6)
        sky.draw_rectangle(
            (250, 250, 252), x - 3 * size, y - size / 2, x + 3 * size, y + size / 2, radius=size / 2
        )
        sky.draw_disc((250, 250, 252), x, y + size / 2, size)
    side_street = rng.uniform(-9, 5)
    _draw_roads(canvas, rng, side_street)
    gap = (
        canvas.project_ground_point(side_street - 1, HOUSES_DISTANCE)[0],
        canvas.project_ground_point(side_street + 6, HOUSES_DISTANCE)[0],
    )
    for draw, length, distance, spacing in (
        (_draw_tower, 18, SKYLINE_DISTANCE, (-1, 2)),
        (_draw_house, 11, HOUSES_DISTANCE, (-0.2, 1)),
        (_draw_tree, 6, TREES_DISTANCE, (1, 11)),
        (_draw_lamp, 5.2, KERB_DISTANCE + 2, (9, 20)),
    ):
        left = -rng.randrange(90)
        while left < canvas.width:
            sprite = _draw_cached_sprite(draw, rng.randrange(SPRITE_VARIANTS), length, distance)
            if distance < SKYLINE_DISTANCE and gap[0] - sprite.width < left < gap[1]:
                left = int(gap[1])
            canvas.paste_sprite(sprite, left, distance)
            left += sprite.width + int(rng.uniform(*spacing) * canvas.focal_length / distance)
    return canvas


def _draw_roads(canvas: Canvas, rng: Random, side_street: float) -> None:
    asphalt = sample_color(rng, (0.55, 0.7), (0.02, 0.14), (0.36, 0.54))
    pavement = sample_color(rng, (0.06, 0.13), (0.05, 0.2), (0.66, 0.8))
    canvas.fill_ground(
        sample_color(rng, (0.22, 0.32), (0.35, 0.55), (0.5, 0.65)), -90, 90, HOUSES_DISTANCE, SKYLINE_DISTANCE
    )
    canvas.fill_ground(pavement, -50, 50, KERB_DISTANCE, HOUSES_DISTANCE)
    canvas.fill_ground(scale_brightness(pavement, 0.75), -50, 50, KERB_DISTANCE - 0.6, KERB_DISTANCE)
    canvas.fill_ground(asphalt, -30, 30, 6, KERB_DISTANCE - 0.6)
    canvas.fill_ground(asphalt, side_street, side_street + 5, KERB_DISTANCE - 1, SKYLINE_DISTANCE)
    for _ in range(rng.randint(2, 6)):  # repairs
        x = rng.uniform(-12, 10)
        near = rng.uniform(7, 18)
        canvas.fill_ground(
            scale_brightness(asphalt, rng.uniform(0.88, 1.1)), x, x + rng.uniform(1, 4), near, near + 1.5
        )
    crossing = rng.uniform(-18, 14)
    for lane in (rng.uniform(8.5, 9.5), rng.uniform(11.5, 12.5), rng.uniform(15.5, 17)):
        for x in np.arange(rng.uniform(-24, -20), 22, 3.5):
            if not crossing - 2 < x < crossing + 3:
                canvas.fill_ground(MARKING_COLOR, x, x + 1.6, lane, lane + 0.2)
    for stripe in np.arange(7, KERB_DISTANCE - 2, 1.5):
        canvas.fill_ground(
            scale_brightness(MARKING_COLOR, 0.9), crossing, crossing + 2.6, stripe, stripe + 0.7
        )


def _draw_tower(pen: Pen, rng: Random) -> None:
    wall = sample_color(rng, (0.56, 0.64), (0.1, 0.25), (0.62, 0.82))
    width = rng.uniform(5, 9)
    height = rng.uniform(7, 17)
    pen.draw_rectangle(wall, 0, 0, width, height)
    for y in np.arange(1.5, height - 1, 1.8):
        pen.draw_rectangle(scale_brightness(wall, 1.12), 0.7, y, width - 0.7, y + 0.6)


def _draw_house(pen: Pen, rng: Random) -> None:
    hue = rng.choice([(0.01, 0.14), (0.01, 0.14), (0.3, 0.62)])
    wall = sample_color(rng, hue, (0.12, 0.48), (0.62, 0.94))
    glass = sample_color(rng, (0.55, 0.62), (0.3, 0.5), (0.3, 0.55))
    bays = rng.randint(3, 5)
    floors = rng.randint(2, 4)
    width = 1.5 * bays + 0.7
    height = 2.1 * floors + 0.3
    pen.draw_rectangle(wall, 0, 0, width, height)
    if rng.random() < 0.5:
        roof = sample_color(rng, (0.01, 0.06), (0.3, 0.6), (0.35, 0.6))
        pen.draw_polygon(roof, 0, height, width, height, width - 1, height + 1.3, 1, height + 1.3)
    else:
        pen.draw_rectangle(scale_brightness(wall, 0.7), 0, height, width, height + 0.3)
    door = rng.randrange(bays)
    for bay in range(bays):
        for floor in range(floors):
            x = 0.7 + 1.5 * bay
            y = 0.7 + 2.1 * floor
            color = glass if rng.random() < 0.88 else (250, 226, 150)
            pen.draw_rectangle(color, x, 0 if (bay, floor) == (door, 0) else y, x + 0.8, y + 1.1)


def _draw_tree(pen: Pen, rng: Random) -> None:
    leaves = sample_color(rng, (0.18, 0.38), (0.5, 0.75), (0.38, 0.6))
    height = rng.uniform(2.8, 4)
    pen.draw_line((92, 66, 46), 0.35, 2, 0, 2, height)
    for light in (0.8, 0.9, 1, 1.1, 1.2):
        x = 2 + rng.uniform(-0.8, 0.8)
        y = height + rng.uniform(-0.6, 0.7)
        pen.draw_disc(scale_brightness(leaves, light), x, y, rng.uniform(0.8, 1.15))


def _draw_lamp(pen: Pen, rng: Random) -> None:
    height = rng.uniform(4.4, 5)
    pen.draw_line((58, 62, 70), 0.14, 0.1, 0, 0.1, height - 0.3, 0.5, height, 1.1, height)
    pen.draw_rectangle((255, 238, 180), 0.7, height - 0.25, 1.2, height - 0.07)
