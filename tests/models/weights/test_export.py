import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from lpld.data.images import load_image
from lpld.models.export import export_model
from lpld.models.faster_rcnn.model import FasterRcnn
from lpld.models.loading import load_model
from lpld.utils.errors import LpldError
from tests.models.weights.helpers import (
    CLASSES,
    assert_same_detections,
    build_random_model,
    compose_architecture,
    create_image,
    detect_objects,
    run_documented_example,
)

SMALL_OVERRIDES = ("pixels.short_side=64", "rpn.test_post_nms=8", "head.width=32")


def create_onnx_session(model, directory):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(export_model(model, "onnx", directory)[0], options)


def read_metadata(session):
    return {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}


def assert_onnx_matches(session, detector, image):
    resized = detector.resize(image).float()
    expected = detector.predict([resized])[0].detections
    actual = session.run(None, {"image": resized.numpy()})
    assert_same_detections((expected.boxes, expected.scores, expected.classes), actual)


@pytest.mark.parametrize(
    "arguments",
    [
        ("r18",),
        ("vgg16",),
        ("r50", "head.pool_size=6", "head.res5_stride=2", "backbone.stride_in_1x1=true", "pixels.bgr=true"),
        ("r50_fpn",),
    ],
    ids=lambda arguments: arguments[0],
)
def test_onnx_detections_match_at_any_size(arguments, tmp_path):
    model = build_random_model(compose_architecture(*arguments, *SMALL_OVERRIDES))
    session = create_onnx_session(model, tmp_path)
    for image in (create_image(150, 100), create_image(70, 181)):
        assert_onnx_matches(session, model.detector, image)
    metadata = read_metadata(session)
    assert metadata["classes"] == list(CLASSES)
    assert metadata["short_side"] == 64


def test_documented_onnx_example(small_model, tmp_path):
    export_model(small_model, "onnx", tmp_path)
    create_image().save(tmp_path / "street.png")
    variables = run_documented_example("onnxruntime", tmp_path)
    assert_same_detections(
        (variables["boxes"], variables["scores"], variables["classes"]), detect_objects(small_model.detector)
    )


def test_onnx_without_detections(small_model, tmp_path):
    architecture = compose_architecture("demo", "head.width=32", "head.min_score=1")
    model = replace(small_model, detector=small_model.detector.clone(architecture.model_dump()))
    outputs = create_onnx_session(model, tmp_path).run(None, {"image": np.zeros((3, 48, 80), np.float32)})
    assert [output.shape for output in outputs] == [(0, 4), (0,), (0,)]


@pytest.mark.parametrize(
    ("arguments", "format", "cause"),
    [
        (("r50",), "detectron2", "head.res5_stride is 1, not 2"),
        (("r50_fpn",), "detectron2", "rpn.whole_pixel_anchors is True"),
        (("r18",), "detectron2", "a map for every stage"),
        (("vgg16", "head.width=8"), "detectron2", "no VGG"),
        (("r18",), "ultralytics", "cannot hold r18"),
        (("r50",), "torchvision", "feature pyramid"),
        (("r50_fpn", "head.aligned=true"), "torchvision", "head.aligned is True, not False"),
    ],
)
def test_model_without_an_equivalent_is_refused(arguments, format, cause, small_model, tmp_path):
    with pytest.raises(LpldError, match=f"{cause}.*Use format=.*onnx"):
        export_model(
            replace(small_model, detector=FasterRcnn(compose_architecture(*arguments), CLASSES)),
            format,
            tmp_path / "out",
        )
    assert not (tmp_path / "out").exists()


def test_existing_file_is_not_overwritten(small_model, tmp_path):
    (tmp_path / "classes.txt").write_text("user data")
    with pytest.raises(LpldError, match=r"classes.txt: exists already"):
        export_model(small_model, "detectron2", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]


def test_export_keeps_the_label_space_and_the_intensity_range(small_model, tmp_path):
    detector = small_model.detector.clone()
    detector.kept_classes = (1,)
    detector.intensity_range = (7000.0, 8200.5)
    model = replace(small_model, detector=detector)

    session = create_onnx_session(model, tmp_path)
    assert read_metadata(session)["intensity_range"] == [7000.0, 8200.5]
    assert_onnx_matches(session, small_model.detector, create_image())
    assert detector.kept_classes == (1,)

    weights_path, _, classes_path, range_path = export_model(model, "detectron2", tmp_path)
    assert json.loads(range_path.read_text()) == {"intensity_range": [7000.0, 8200.5]}
    imported = load_model(weights_path, classes=str(classes_path)).detector
    assert imported.classes == CLASSES
    assert imported.intensity_range == (7000.0, 8200.5)
    with pytest.raises(LpldError, match=r"intensity_range.json: exists already"):
        export_model(small_model, "onnx", tmp_path)


def test_documented_intensity_mapping_equals_load_image(tmp_path):
    Image.fromarray(np.arange(6900, 8400, dtype=np.uint16).reshape(30, 50)).save(tmp_path / "frame.png")
    (tmp_path / "intensity_range.json").write_text('{"intensity_range": [7000, 8201]}')
    expected = load_image(tmp_path / "frame.png", intensity_range=(7000, 8201))
    assert np.array_equal(run_documented_example("frame.png", tmp_path)["image"], expected)


def test_import_adapt_and_export_from_the_command_line(run_cli, run_directory, tmp_path, capsys):
    def run_export(weights, name):
        return run_cli("export", f"weights={weights}", "format=detectron2", f"out={tmp_path / name}")

    assert run_export(run_directory, "source") == 0
    (tmp_path / "images").mkdir()
    for width in (120, 150):
        create_image(width).save(tmp_path / f"images/{width}.png")
    arguments = [
        f"weights={tmp_path}/source/detectron2.pth",
        f"weights_config={tmp_path}/source/detectron2.yaml",
        *("dataset=custom", f"dataset.target={tmp_path}/images", "classes=[a,b,c]", "trainer.max_epochs=1"),
        *("logger=csv", "report=false", "guard.enabled=false"),
    ]
    assert run_cli("train", *arguments, f"out={tmp_path / 'adapted'}") == 0
    assert [entry["event"] for entry in load_model(tmp_path / "adapted").history] == ["imported", "adapted"]
    assert run_export(tmp_path / "adapted", "exported") == 0
    assert (tmp_path / "exported/classes.txt").read_text() == "a\nb\nc\n"
    assert run_export(tmp_path / "adapted", "exported") == 1
    assert "detectron2.pth: exists already" in capsys.readouterr().err
