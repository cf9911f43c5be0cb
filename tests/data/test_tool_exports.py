"""The default exports of LabelMe, Label Studio, CVAT and VIA, and CSV tables."""

import json

import pytest

from lpld.utils.errors import LpldError
from tests.data.reading import (
    BICYCLE,
    CAR,
    get_objects,
    open_custom,
    read_both_splits,
    read_label_file,
    write_tree,
)
from tests.data.test_labels import iterate_entries
from tests.data.writers import format_voc_xml

ROTATED_CAR = [("car", 32, 8, 64, 56)]
PERCENT_BOX = {"x": 25, "y": 25, "width": 50, "height": 50}
CVAT_CORNERS = 'xtl="24" ytl="16" xbr="72" ybr="48"'
ORIGINAL_SIZE = {"original_width": 96, "original_height": 64}


def build_labelme(*shapes):
    return {
        "version": "5.5.0",
        "shapes": list(shapes),
        "imagePath": "..\\old\\x.jpg",
        "imageWidth": 96,
        "imageHeight": 64,
    }


def build_shape(shape_type, points, **fields):
    return {"label": "car", "shape_type": shape_type, "points": points, "group_id": None} | fields


def build_task(image, *values, **annotation_fields):
    results = [{"value": value} | ORIGINAL_SIZE for value in values]
    return {"id": 1, "data": {"photo": image}, "annotations": [{"result": results} | annotation_fields]}


def format_cvat(images):
    labels = "<label><name>vélo</name></label><label><name>car</name></label>"
    labels += "<label><name>night</name><type>tag</type></label>"
    meta = f"<meta><job><labels>{labels}</labels></job></meta>"
    return f"<annotations><version>1.1</version>{meta}{images}</annotations>"


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([build_shape("rectangle", [[72, 48], [24, 16]])], CAR),
        ([build_shape("rectangle", [[24, 16], [72, 16], [72, 48], [24, 48]])], CAR),
        ([build_shape(None, [[24, 30], [50, 16], [72, 48]]), build_shape("point", [[1, 1]])], CAR),
        ([build_shape("circle", [[48, 32], [51, 36]])], [("car", 43, 27, 53, 37)]),
        ([build_shape("polygon", [[x, 16], [x, 48], [x + 8, 30]], group_id=0) for x in (24, 64)], CAR),
        ([build_shape("rectangle", [[24, 16], [72, 48]], group_id=1)] * 2, CAR * 2),
        ([], []),
    ],
)
def test_labelme_shapes(shapes, expected, tmp_path):
    assert get_objects(read_label_file(tmp_path, "a.json", build_labelme(*shapes))) == {"a.jpg": expected}
    assert open_custom(tmp_path).protocol["labels"] == "LabelMe"


def test_truncated_labelme_file_is_not_a_sidecar_file(tmp_path):
    write_tree(tmp_path, {"a.jpg": None, "a.json": {"shapes": []}, "b.jpg": None, "b.json": '{"version": '})
    with pytest.raises(LpldError, match=r"b\.json, line 1: is not valid JSON"):
        open_custom(tmp_path).test()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([PERCENT_BOX | {"rectanglelabels": ["car"]}, PERCENT_BOX | {"choices": ["parked"]}], CAR),
        ([PERCENT_BOX, PERCENT_BOX | {"labels": ["car"]}], CAR),
        # The pivot is the top left corner, here at pixel (64, 8).
        ([PERCENT_BOX | {"x": 200 / 3, "y": 12.5, "rotation": 90, "rectanglelabels": ["car"]}], ROTATED_CAR),
        ([{"points": [[25, 50], [50, 25], [75, 75]], "polygonlabels": ["car"]}], CAR),
        (
            [{"x": 50, "y": 50, "radiusX": 25, "radiusY": 25, "rotation": 90, "ellipselabels": ["car"]}],
            ROTATED_CAR,
        ),
        ([{"x": 5, "y": 5, "width": 0.3, "keypointlabels": ["wheel"]}], []),
        ([], []),
    ],
)
@pytest.mark.parametrize("export", ["json", "json-min", "csv"])
def test_label_studio_regions(export, values, expected, tmp_path):
    image = "/data/upload/3/0f3a9c1e-a.jpg"
    regions = [value | ORIGINAL_SIZE for value in values]
    cell = json.dumps(regions).replace('"', '""')
    label_name, content = {
        "json": ("project-3.json", [build_task(image, *values)]),
        "json-min": (
            "project-3.json",
            [{"image": image, "label": regions, "annotator": 1, "annotation_id": 4}],
        ),
        "csv": ("project-3.csv", f'"annotation_id","annotator","image","label"\n4,1,"{image}","{cell}"\n'),
    }[export]
    assert get_objects(read_label_file(tmp_path, label_name, content)) == {"a.jpg": expected}


@pytest.mark.parametrize(
    ("reference", "file_name"),
    [
        ("/data/upload/3/0f3a9c1e-my_photo_1.jpg", "my photo (1).jpg"),
        ("/data/upload/3/0f3a9c1e-a.jpg", "0f3a9c1e-a.jpg"),
        ("/data/local-files/?d=set%201/day/%C3%A9t%C3%A9.jpg", "day/été.jpg"),
        ("https://example.com/night/a%20b.jpg?Signature=x.y", "night/a b.jpg"),
    ],
)
def test_label_studio_image_references(reference, file_name, tmp_path):
    task = build_task(reference, PERCENT_BOX | {"rectanglelabels": ["car"]})
    write_tree(tmp_path, {file_name: None, "z/été.jpg": None, "z/a b.jpg": None, "export.json": [task]})
    assert get_objects(open_custom(tmp_path).test()) == {file_name: CAR}


def test_label_studio_uses_only_submitted_annotations(tmp_path):
    car = PERCENT_BOX | {"rectanglelabels": ["car"]}
    reviewed = build_task("a.jpg", car, ground_truth=True)
    reviewed["annotations"] += build_task("a.jpg", car, car)["annotations"]
    predicted = {"data": {"photo": "c.jpg"}, "annotations": [], "predictions": reviewed["annotations"]}
    tasks = [reviewed, build_task("b.jpg", was_cancelled=True), predicted]
    split = open_custom(
        write_tree(tmp_path, {"a.jpg": None, "b.jpg": None, "c.jpg": None, "x.json": tasks})
    ).test()
    assert get_objects(split) == {"a.jpg": CAR}
    assert "several annotations" in split.notes[1]


def test_per_image_labels_with_an_upload_prefix(tmp_path):
    assert get_objects(read_label_file(tmp_path, "Annotations/0f3a9c1e-a.xml", format_voc_xml(CAR))) == {
        "a.jpg": CAR
    }


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ('<box label="car" xtl="24.00" ytl="16.00" xbr="72.00" ybr="48.00"/><tag label="night"/>', CAR),
        ('<box label="car" xtl="24" ytl="16" xbr="72" ybr="48" rotation="270.00"/>', ROTATED_CAR),
        (
            '<polygon label="car" points="24.0,30.0;50.0,16.0;72.0,48.0"/><points label="car" points="1,1"/>',
            CAR,
        ),
        ('<ellipse label="car" cx="48" cy="32" rx="24" ry="16"/>', CAR),
        ('<mask label="car" rle="0, 1536" left="24" top="16" width="48" height="32"/>', CAR),
        ("", []),
    ],
)
def test_cvat_shapes(shapes, expected, tmp_path):
    content = format_cvat(f'<image id="0" name="a.jpg" width="96" height="64">{shapes}</image>')
    split = read_label_file(tmp_path, "export.xml", content)
    assert (get_objects(split), split.classes) == ({"a.jpg": expected}, ("vélo", "car"))


def test_cvat_project_with_the_same_name_in_two_subsets(tmp_path):
    images = "".join(
        f'<image name="0.jpg" subset="{subset}"><box label="{name}" {CVAT_CORNERS}/></image>'
        for subset, name in (("Train", "car"), ("Validation", "vélo"))
    )
    files = {
        "images/Train/0.jpg": None,
        "images/Validation/0.jpg": None,
        "annotations.xml": format_cvat(images),
    }
    assert read_both_splits(open_custom(write_tree(tmp_path, files))) == {
        "train": {"0.jpg": CAR},
        "val": {"0.jpg": BICYCLE},
    }


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,192,128,car,48,32,144,96\n",
        '\ufeff"image","xmin","ymin","xmax","ymax","label"\r\n\r\n"C:\\x\\a.jpg",24,16,72,48,"car"\r\n,,,,,\r\n',
        "sep=;\nFile Name;Class;X Min;Y Min;X Max;Y Max\na.jpg;car;24,0;16,0;72,0;48,0\n",
        "image_id\tlabel\tx\ty\tw\th\twidth\theight\na\tcar\t24\t16\t48\t32\t96\t64\n",
        "file, x, y, width, height, category\na.jpg, 24, 16, 48, 32, car\n",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\ncar,24,16,48,32,a.jpg,96,64",
        "image,class,x_center,y_center,width,height\na.jpg,car,0.5,0.5,0.5,0.5\n",
        "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\na,car,0.25,0.75,0.25,0.75,-1\n",
        "filename,file_size,region_count,region_shape_attributes,region_attributes\n"
        'a.jpg,9,1,"{""name"":""rect"",""x"":24,""y"":16,""width"":48,""height"":32}","{""kind"":""car""}"\n',
        "#filename,region_shape_attributes,region_attributes\n"
        'a.jpg,"{""name"":""polygon"",""all_points_x"":[24,72,50],""all_points_y"":[16,20,48]}",'
        '"{""Class"":{""car"":true},""note"":""""}"\n',
    ],
)
def test_csv_conventions(text, tmp_path):
    assert get_objects(read_label_file(tmp_path, "table.csv", text)) == {"a.jpg": CAR}


def test_csv_files_define_splits_and_list_empty_images(tmp_path):
    header = "filename,class,xmin,ymin,xmax,ymax\n"
    files = {f"images/{name}.jpg": None for name in "abc"}
    files["train_labels.csv"] = header + "a.jpg,car,24,16,72,48\nb.jpg,,,,,\n"
    files["test_labels.csv"] = header + "c.jpg,vélo,24,16,72,48\n"
    expected = {"train": {"a.jpg": CAR, "b.jpg": []}, "val": {"c.jpg": BICYCLE}}
    assert read_both_splits(open_custom(write_tree(tmp_path, files))) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,class,x,y,w,h\na.jpg,car,0.5,0.5,0.5,0.5", "corner or the center"),
        ("image,class,x1,y1,x2,y2\n\na.jpg,car,24,16,72", "line 3, '' is not a number"),
        ("image,class,x1,y1,x2,y2\na.jpg,car,24,5,16,72,48", "line 2: has 7 values"),
        ("image,x1,y1,x2,y2\na.jpg,24,16,72,48", "without a `class` column"),
    ],
)
def test_invalid_csv_is_rejected(text, message, tmp_path):
    with pytest.raises(LpldError, match=rf"table\.csv.*{message}"):
        read_label_file(tmp_path, "table.csv", text)


@pytest.mark.parametrize(
    "content",
    [
        build_labelme(
            build_shape("circle", [[48, 32], [51, 36]], group_id=1), build_shape("mask", [[1, 1], [9, 9]])
        ),
        [build_task("a.jpg", PERCENT_BOX | {"rotation": 5, "rectanglelabels": ["car"]})],
    ],
)
def test_json_values_of_the_wrong_type_give_a_result_or_an_error(content, tmp_path):
    for node, key in list(iterate_entries(content)):
        original = node[key]
        for node[key] in (None, "x", 1.5, [[]], {"a": 1}):
            try:
                assert len(read_label_file(tmp_path, "a.json", content).samples) == 1
            except LpldError as error:
                assert "a.json" in str(error)
        node[key] = original
