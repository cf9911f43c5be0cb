"""The readers of VOC, COCO, BDD100K, YOLO and KITTI, and the validation of their boxes."""

import os
from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lpld.data.images import load_image
from lpld.utils.errors import LpldError
from tests.data.reading import CLASSES, SPLITS, get_objects, open_custom, read_both_splits, read_label_file
from tests.data.writers import (
    IMAGE_SIZE,
    LAYOUTS,
    build_bdd_frame,
    build_coco,
    create_exif,
    format_kitti,
    format_voc_xml,
    write_dataset,
    write_file,
    write_image,
    write_json,
)

CAR = [("car", 4, 6, 40, 30)]
deterministic = settings(derandomize=True, deadline=None, database=None, max_examples=15)


@st.composite
def generate_object(draw):
    (x1, x2), (y1, y2) = (
        sorted(draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in IMAGE_SIZE
    )
    return draw(st.sampled_from(CLASSES)), x1, y1, x2, y2


def exceeds_one_pixel(item):
    _, x1, y1, x2, y2 = item
    return max(x2 - x1, y2 - y1) > 1


@pytest.mark.parametrize("layout", LAYOUTS)
@deterministic
@given(objects=st.lists(generate_object().filter(exceeds_one_pixel), min_size=1, max_size=5))
def test_boxes_round_trip(layout, tmp_path_factory, objects):
    splits = {"train": {"a.jpg": CAR + objects, "b ö.jpg": []}, "val": {"c.jpg": objects + CAR}}
    assert (
        read_both_splits(open_custom(write_dataset(layout, tmp_path_factory.mktemp("d"), splits, CLASSES)))
        == splits
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_corrupted_files_give_valid_boxes_or_an_error(layout, tmp_path):
    write_dataset(layout, tmp_path, SPLITS, CLASSES)
    files = sorted(path for path in tmp_path.rglob("*.*") if path.suffix != ".jpg" or path.stem == "c")
    insertions = [
        b"",
        b"\0",
        b"\xff",
        b"\n",
        b"nan",
        b"-1e400",
        b"null",
        b"[]",
        b"{}",
        b'"',
        b"<",
        b": ",
        b"9" * 400,
    ]

    @settings(deterministic, max_examples=60)
    @given(st.sampled_from(files), st.floats(0, 1), st.integers(0, 12), st.sampled_from(insertions))
    def corrupt_and_read(path, position, length, insert):
        content = path.read_bytes()
        start = int(position * len(content))
        path.write_bytes(content[:start] + insert + content[start + length :])
        try:
            for images in read_both_splits(open_custom(tmp_path)).values():
                for _, x1, y1, x2, y2 in chain(*images.values()):
                    assert 0 <= x1 < x2 <= 96 and 0 <= y1 < y2 <= 64
        except LpldError as error:
            assert str(tmp_path) in str(error)
        finally:
            path.write_bytes(content)

    corrupt_and_read()


def iterate_entries(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from iterate_entries(child)


@pytest.mark.parametrize("content", [build_coco({"a.jpg": CAR}, CLASSES), [build_bdd_frame("a.jpg", CAR)]])
def test_json_values_of_the_wrong_type_give_a_result_or_an_error(content, tmp_path):
    read_label_file(tmp_path, "labels.json", content)
    for node, key in list(iterate_entries(content)):
        original = node[key]
        for node[key] in (None, "x", 1.5, [[]], {"a": 1}):
            write_json(tmp_path / "labels.json", content)
            try:
                assert len(open_custom(tmp_path).test().samples) == 1
            except LpldError as error:
                assert "labels.json" in str(error)
        node[key] = original


def test_voc_parts_floats_and_difficult(tmp_path):
    box = "<bndbox><ymax>30</ymax><xmin>5.5</xmin><ymin>7</ymin><XMAX>40</XMAX></bndbox>"
    part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
    text = f"""
        <?xml version="1.0" encoding="ISO-8859-1"?>
        <annotation><filename>wrong</filename><owner><name>Zoë</name></owner>
        <object>{part}<name> Car </name>{box}<difficult>1</difficult></object>
        <Object><name>car</name>{box}</Object><object><name>car</name>{box}<difficult/></object></annotation>"""
    split = read_label_file(tmp_path, "a.xml", text.encode("latin-1"))
    assert get_objects(split) == {"a.jpg": [("car", 4.5, 6, 40, 30)] * 3}
    assert split.samples[0].labels.difficult.tolist() == [True, False, False]


def test_clipped_and_skipped_boxes_are_counted(tmp_path):
    boxes = [(-1, -1, 97, 65), (80, 50, 120, 70), (100, 10, 120, 20), (30, 10, 20, 20), (9, 9, 10, 10)]
    split = read_label_file(tmp_path, "a.xml", format_voc_xml([("car", *box) for box in boxes]))
    assert get_objects(split) == {"a.jpg": [("car", 0, 0, 96, 64), ("car", 80, 50, 96, 64)]}
    assert split.notes == (
        "boxes that cross their image's edge, clipped: 1 (a.jpg)",
        "boxes outside their image, skipped: 1 (a.jpg)",
        "empty boxes, skipped: 2 (a.jpg)",
    )


@pytest.mark.parametrize(
    ("stated_size", "box", "expected", "note"),
    [
        ((192, 128), (8, 12, 80, 60), (4, 6, 40, 30), "scaled"),
        ((192, 64), (100, 6, 180, 30), (50, 6, 90, 30), "scaled"),
        ((600, 594), (4, 6, 40, 30), (4, 6, 40, 30), "kept"),
        ((0, 0), (4, 6, 40, 30), (4, 6, 40, 30), ""),
    ],
)
def test_label_size_differs_from_image_size(stated_size, box, expected, note, tmp_path):
    split = read_label_file(tmp_path, "a.xml", format_voc_xml([("car", *box)], stated_size))
    assert get_objects(split) == {"a.jpg": [("car", *expected)]}
    assert note in split.notes[0] if note else not split.notes


@pytest.mark.parametrize(("stated_size", "upright"), [(IMAGE_SIZE, False), (IMAGE_SIZE[::-1], True)])
def test_label_size_selects_the_exif_frame(stated_size, upright, tmp_path):
    write_image(tmp_path / "a.jpg", exif=create_exif(6))
    write_file(tmp_path / "a.xml", format_voc_xml(CAR, stated_size))
    split = open_custom(tmp_path).test()
    sample = split.samples[0]
    assert (sample.upright, sample.size, get_objects(split)["a.jpg"]) == (upright, stated_size, CAR)
    assert load_image(sample.path, sample.upright).size == stated_size


@pytest.mark.parametrize(
    ("coordinates", "yaml_line"),
    [
        ("0.25 0.5 0.5 0.25 0.75 0.75", ""),  # a triangle
        ("0.25 0.25 0.75 0.25 0.75 0.75 0.25 0.75 0.93", ""),  # an oriented box and a confidence
        ("0.25 0.25 0.75 0.3 0.7 0.75 0.4 0.6 0.3 0.5 0.93 7", ""),  # a polygon, a confidence and a track id
        ("0.5 0.5 0.5 0.5 0.91", ""),
        ("0.5 0.5 0.5 0.5 12", ""),
        ("0.5 0.5 0.5 0.5 0.91 1", ""),
        ("0.5 0.5 0.5 0.5 0.91 37", ""),
        ("0.5 0.5 0.5 0.5 0.4 0.4 2.0 0.6 0.6 1.0", ""),  # keypoints with visibility flags
        ("0.5 0.5 0.5 0.5 0.1 0.1", "kpt_shape: [1, 2]"),
        ("0.5 0.5 0.5 0.25 0.25 0.5 0.75 0.75 0.6 0.6", "task: segment"),
    ],
)
def test_yolo_row_variants(coordinates, yaml_line, tmp_path):
    write_file(tmp_path / "data.yaml", f"names: [car, vélo]\n{yaml_line}")
    split = read_label_file(tmp_path, "a.txt", f"1.0\t{coordinates}")
    assert get_objects(split) == {"a.jpg": [("vélo", 24, 16, 72, 48)]}


@pytest.mark.parametrize("extra_values", ["0.4 0.4 0.6 0.65", "0.4 0.4 0.98 0.6 0.6 0.87", "0.91 1.0"])
def test_ambiguous_yolo_rows_are_rejected_with_a_working_remedy(extra_values, tmp_path):
    with pytest.raises(LpldError, match=r"a\.txt, line 1: .*ambiguous.*kpt_shape"):
        read_label_file(tmp_path, "a.txt", f"0 0.5 0.5 0.5 0.5 {extra_values}")
    write_file(tmp_path / "data.yaml", "names: [car]\nkpt_shape: [2, 2]")
    assert get_objects(open_custom(tmp_path).test()) == {"a.jpg": [("car", 24, 16, 72, 48)]}


@pytest.mark.parametrize("label_name", ["a.xml", "coco.json"])
def test_cvat_rotation_attribute(label_name, tmp_path):
    objects = [("car", 24, 16, 72, 48)]
    attributes = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    voc = format_voc_xml(objects).replace("</object>", f"{attributes}</object>")
    coco = build_coco({"a.jpg": objects}, CLASSES)
    coco["annotations"][0]["attributes"] = {"rotation": 90.0}
    split = read_label_file(tmp_path, label_name, voc if label_name == "a.xml" else coco)
    assert get_objects(split) == {"a.jpg": [("car", 32, 8, 64, 56)]}


def test_xml_encoding_declaration_is_honoured(tmp_path):
    objects = [("汽车", 4, 6, 40, 30)]
    text = format_voc_xml(objects)
    declared = f'<?xml version="1.0" encoding="gb2312"?>\n{text}'.encode("gb2312")
    assert get_objects(read_label_file(tmp_path, "a.xml", declared)) == {"a.jpg": objects}
    with pytest.raises(LpldError, match=r"a\.xml, line 3: .*save it as UTF-8"):
        read_label_file(tmp_path, "a.xml", text.encode("gb2312"))


def test_labels_with_only_crowds_are_rejected(tmp_path):
    content = build_coco({"a.jpg": CAR}, CLASSES)
    content["annotations"][0]["iscrowd"] = 1
    with pytest.raises(LpldError, match="every object has iscrowd=1"):
        read_label_file(tmp_path, "coco.json", content)


def test_roboflow_coco_placeholder_is_dropped_and_crowds_are_kept(tmp_path):
    content = build_coco({"a.jpg": CAR * 2, "missing.jpg": CAR}, CLASSES)
    content["categories"] = [{"id": 0, "name": "cars", "supercategory": "none"}] + [
        category | {"supercategory": "cars"} for category in content["categories"]
    ]
    content["annotations"][0]["iscrowd"] = 1
    write_image(tmp_path / "unlisted.jpg")
    split = read_label_file(tmp_path, "_annotations.coco.json", content)
    assert (split.classes, split.category_ids) == (("car", "vélo"), (1, 3))
    assert [sample.labels.crowd.tolist() for sample in split.samples] == [[True, False]]
    assert [note.rpartition(" ")[2] for note in split.notes] == ["(unlisted.jpg)", "(missing.jpg)"]


def test_bdd_ignore_regions_and_lanes(tmp_path):
    frame = build_bdd_frame("a.jpg", [*CAR, ("trailer", 1, 1, 9, 9)])
    frame["labels"].append({"category": "lane", "box2d": None, "poly2d": []})
    split = read_label_file(tmp_path, "det.json", [frame])
    assert get_objects(split) == {"a.jpg": [*CAR, ("truck", 1, 1, 9, 9)]}
    assert split.samples[0].labels.crowd.tolist() == [False, True]
    assert "lanes" in split.notes[0]


def test_class_map_renames_and_merges(tmp_path):
    text = format_kitti([(name, 4, 6, 40, 30) for name in ("Van", "Car", "Pedestrian", "DontCare")])
    split = read_label_file(tmp_path, "a.txt", text, class_map={"van": "Car", "pedestrian": "person"})
    assert split.classes == ("Car", "person")
    assert split.samples[0].labels.classes.tolist() == [0, 0, 1]
    assert split.notes == ("DontCare regions, skipped: 1 (a.jpg)",)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "0 0.5 0.5 0.1 0.1\n\n0 0.5 0.5 0.1", "line 3: has 4 values"),
        ("a.txt", "0 0.1 0.1 0.9 0.1 0.9 0.9\n0 0.1 0.1 0.9 0.1 0.9 0.9 0.5", "line 2: has 8 values"),
        ("a.txt", "2 0.5 0.5 0.1 0.1", "line 1: class 2 is not among"),
        ("a.txt", "0 0,5 0,5 0,1 0,1", "line 1: '0,5' is not a number"),
        ("a.txt", "0 nan 0.5 0.1 0.1", "line 1: 'nan' is not a number"),
        ("a.txt", "0 0.5 0.5 0.1 0.1\n0 48 32 10 10", "line 2: 48 is not a fraction"),
        ("a.txt", "0 0.5 0.5 0.1 0.1".encode("utf-16"), "line 1: is not UTF-8"),
        ("a.txt", format_kitti(CAR) + "Car 0 0 0 1 1 9 9", "line 2: has 8 values"),
        (
            "a.xml",
            format_voc_xml(CAR * 2).replace("40</xmax>", "4O</xmax>"),
            "line 3: .*'4O' is not a number",
        ),
        ("a.xml", format_voc_xml(CAR).replace("<ymax>30</ymax>", ""), "line 3: .*<ymax> is missing"),
        (
            "a.xml",
            "\n" + format_voc_xml([("R", 1, 1, 9, 9)]).replace(">R<", ">R&D<"),
            "line 4: is not valid XML",
        ),
        ("a.xml", "<annotation>" + "<a>" * 200 + "</a>" * 200 + "</annotation>", "nested"),
        ("b.json", '{"images": [],\n"annotations": [}', "line 2: is not valid JSON"),
        ("labels.json", "[" * 100_000, "nested"),
        ("b.json", build_coco({"a.jpg": CAR}, CLASSES) | {"categories": []}, "annotation 1, no category"),
    ],
    ids=range(15),
)
def test_invalid_file_error_names_the_line(name, text, message, tmp_path):
    with pytest.raises(LpldError, match=rf"{name}.*{message}"):
        read_label_file(tmp_path, name, text)


def test_fractions_in_a_pixel_format_are_rejected(tmp_path):
    with pytest.raises(LpldError, match="fractions of the image"):
        read_label_file(tmp_path, "b.json", build_coco({"a.jpg": [("car", 0.1, 0.1, 0.8, 0.9)]}, CLASSES))


def test_oversized_label_file_is_rejected_before_reading(tmp_path):
    write_image(tmp_path / "a.jpg")
    os.truncate(write_file(tmp_path / "a.xml", ""), 2**34)
    with pytest.raises(LpldError, match="limit of 16 MB"):
        open_custom(tmp_path).test()
