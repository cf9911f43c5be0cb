import numpy as np
import pytest
from PIL import Image, ImageColor

from lpld.report.colors import get_class_color
from lpld.report.drawing import draw_detections
from tests.evaluation.build import create_prediction


def draw_on_black(name="car", size=(200, 100), box=(20, 40, 120, 90), score=0.9):
    prediction = create_prediction((0, *box, score))
    return np.asarray(draw_detections(Image.new("RGB", size), prediction, [name], 0.5))


def test_box_is_drawn_on_a_copy():
    image = Image.new("RGB", (200, 100))
    result = draw_detections(image, create_prediction((1, 20, 40, 120, 90, 0.9)), ["car", "bus"], 0.5)
    assert result.getpixel((70, 90)) == ImageColor.getrgb(get_class_color(1))
    assert result.getpixel((70, 65)) == (0, 0, 0)
    assert image.getbbox() is None


def test_detection_below_min_score_is_not_drawn():
    assert not draw_on_black(score=0.4).any()


@pytest.mark.parametrize("names", [("vélo", "vèlo"), ("кот", "кит")])
def test_non_ascii_letters_have_distinct_glyphs(names):
    assert (draw_on_black(names[0]) != draw_on_black(names[1])).any()


def test_name_with_missing_glyphs_is_replaced_by_the_class_index():
    assert (draw_on_black("汽车") == draw_on_black("class 0")).all()


def test_caption_scales_with_the_image_and_stays_inside():
    mask = draw_on_black(size=(4000, 3000), box=(3995, 0, 4000, 5)).any(2)
    assert mask.any(1).sum() > 60 and mask.any(0).sum() > 200
