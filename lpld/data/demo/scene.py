"""Composes one scene from objects at random distances, with limited occlusion."""

from dataclasses import dataclass
from random import Random

from PIL import Image, ImageDraw, ImageOps

from lpld.data.demo.background import FOCAL_LENGTH, SUPERSAMPLING, Canvas, draw_background, draw_sprite
from lpld.data.demo.objects import CLASSES, DISTRACTORS, ObjectType

MIN_DISTANCE = 8.0  # metres
MAX_DISTANCE = 24.0
MAX_BOX_SIDE = 70  # pixels
MAX_OCCLUSION = 0.2  # the fraction of a box that all other boxes together may cover

Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Scene:
    image: Image.Image
    depth: Image.Image  # metres
    objects: list[tuple[str, Box]]  # 0-based x1, y1, x2, y2


@dataclass
class _PlacedObject:
    name: str | None  # None for a distractor
    sprite: Image.Image
    distance: float
    box: Box  # on the canvas
    occlusion_budget: float  # how many more of its pixels another box may cover


def draw_scene(rng: Random) -> Scene:
    canvas = draw_background(rng)
    placed: list[_PlacedObject] = []
    object_count = rng.randint(3, 8)
    while len(placed) < object_count:
        (name,) = rng.choices(list(CLASSES), [object_type.frequency for object_type in CLASSES.values()])
        _try_place_object(canvas, rng, placed, name, CLASSES[name])
    for object_type in rng.choices(
        DISTRACTORS, [object_type.frequency for object_type in DISTRACTORS], k=rng.randint(0, 3)
    ):
        _try_place_object(canvas, rng, placed, None, object_type)

    placed.sort(key=lambda placed_object: -placed_object.distance)
    shadows = ImageDraw.Draw(canvas.image, "RGBA")
    for placed_object in placed:
        left, _, right, bottom = placed_object.box
        thickness = 0.14 * canvas.focal_length / placed_object.distance
        shadows.ellipse((left, bottom - thickness, right, bottom + thickness), (0, 0, 0, 60))
        canvas.paste_sprite(placed_object.sprite, left, placed_object.distance)
    objects = [
        (placed_object.name, _downsample_box(placed_object.box))
        for placed_object in placed
        if placed_object.name
    ]
    return Scene(canvas.image.reduce(SUPERSAMPLING), canvas.depth.reduce(SUPERSAMPLING), objects)


def _try_place_object(
    canvas: Canvas, rng: Random, placed: list[_PlacedObject], name: str | None, object_type: ObjectType
) -> None:
    """Append one object to `placed`, unless no position is free at its sampled distance."""
    min_distance = max(MIN_DISTANCE, FOCAL_LENGTH * object_type.length / MAX_BOX_SIDE)
    distance = min_distance * (MAX_DISTANCE / min_distance) ** rng.random()
    sprite = draw_sprite(object_type.draw, rng, object_type.length, distance)
    if rng.random() < 0.5:
        sprite = ImageOps.mirror(sprite)
    bottom = round(canvas.project_ground_point(0, distance)[1])
    occlusion_budget = MAX_OCCLUSION * sprite.width * sprite.height
    for _ in range(30):
        left = rng.randrange(canvas.width - sprite.width)
        box = (left, bottom - sprite.height, left + sprite.width, bottom)
        overlaps = [(other, _compute_intersection_area(box, other.box)) for other in placed]
        occluded_area = sum(area for _, area in overlaps)
        if occluded_area <= occlusion_budget and all(
            area <= other.occlusion_budget for other, area in overlaps
        ):
            for other, area in overlaps:
                other.occlusion_budget -= area
            placed.append(_PlacedObject(name, sprite, distance, box, occlusion_budget - occluded_area))
            return


def _compute_intersection_area(a: Box, b: Box) -> int:
    return max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))


def _downsample_box(box: Box) -> Box:
    x1, y1, x2, y2 = (round(edge / SUPERSAMPLING) for edge in box)
    return x1, y1, x2, y2
