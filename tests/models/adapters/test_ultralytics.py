import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from lpld.models.adapters.ultralytics.library import DEFAULT_CFG
from lpld.models.export import export_model
from lpld.models.loading import load_model
from lpld.models.model_file import save_model
from lpld.structures import Detections
from lpld.utils.errors import LpldError
from tests.models.adapters.build_ultralytics import (
    CLASSES,
    KINDS,
    build_library_model,
    build_tiny_model,
    save_checkpoint,
)
from tests.models.adapters.dense_helpers import (
    assert_same_detections,
    create_image,
    create_targets,
    detect_objects,
    run_onnx,
    train_one_step,
)

MIN_SCORE = 0.12
IMAGES = (create_image(200, 117), create_image(45, 70))  # reduced and enlarged, with odd padding


@pytest.fixture(autouse=True)
def keep_thread_count(monkeypatch):
    """The library raises the count, which makes parallel test workers compete for the cores."""
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)


def assert_parity(path, detector=None, images=IMAGES, **arguments):
    from ultralytics import YOLO

    detector = detector or load_model(path).detector
    library_model = YOLO(path, task="detect")
    for image in images:
        boxes = library_model.predict(image, conf=MIN_SCORE, device="cpu", **arguments)[0].boxes
        expected = Detections(boxes.xyxy, boxes.conf, boxes.cls.long())
        assert_same_detections(detect_objects(detector, image, MIN_SCORE), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_import_and_adapted_export_match_library(kind, tmp_path):
    path = save_checkpoint(tmp_path / "source.pt", build_library_model(kind))
    model = load_model(path)
    assert model.classes == CLASSES
    assert_parity(path, model.detector)

    train_one_step(model.detector, create_image(96, 64))
    exported = export_model(model, "ultralytics", tmp_path / "export")[0]
    assert_parity(exported, model.detector)
    assert load_model(exported).classes == CLASSES


@pytest.mark.parametrize(("kind", "nms_free"), [("yolov8", False), ("yolo26", True)])
def test_fused_checkpoint_trains_and_matches_library(kind, nms_free, tmp_path):
    source = build_library_model(kind)
    source.end2end = nms_free
    model = load_model(save_checkpoint(tmp_path / "fused.pt", source.fuse(verbose=False)))
    assert not model.moments
    assert_parity(tmp_path / "fused.pt", model.detector)
    train_one_step(model.detector, create_image(96, 64))
    assert_parity(export_model(model, "ultralytics", tmp_path / "export")[0], model.detector)


def test_fine_tuned_class_branch_and_sppf_activation_are_kept(tmp_path):
    source = build_library_model("yolo11", [str(index) for index in range(40)])
    head = source.model[-1]
    for branch in head.cv3:
        branch[-1].weight.data = branch[-1].weight.data[:3]
        branch[-1].bias.data = branch[-1].bias.data[:3]
    head.nc = source.yaml["nc"] = 3
    source.names = dict(enumerate(CLASSES))
    source.model[9].cv1.act = nn.Identity()
    assert_parity(save_checkpoint(tmp_path / "tuned.pt", source))


def test_onnx_export_accepts_other_image_sizes(tmp_path):
    model = build_tiny_model("yolo11")
    path = export_model(model, "onnx", tmp_path)[0]
    for image in map(model.detector.resize, IMAGES):
        assert_same_detections(run_onnx(path, image), model.detector.predict([image])[0].detections)


def test_library_exports_our_export_to_onnx(tmp_path):
    from ultralytics import YOLO

    model = build_tiny_model("yolov8")
    exported = export_model(model, "ultralytics", tmp_path)[0]
    graph = YOLO(exported).export(format="onnx", simplify=False, device="cpu")
    assert_parity(graph, model.detector, [create_image(120, 120)])  # that graph's input is square


@pytest.mark.parametrize("kind", ["yolov8", "yolo26"])
def test_losses_equal_library_losses(kind):
    detector = build_tiny_model(kind).detector
    image = detector.resize(create_image(96, 60))  # padded by two rows at the top and the bottom
    losses, _ = detector.compute_losses([image, image], [create_targets()] * 2, torch.Generator())

    library_model = build_library_model(kind).half().float()
    library_model.args = DEFAULT_CFG
    batch = {
        "img": nn.functional.pad(image[None].float(), (0, 0, 2, 2), value=114) / 255,
        "batch_idx": torch.zeros(2),
        "cls": torch.tensor([0, 2]),
        "bboxes": torch.tensor([[26, 28, 36, 32], [64, 39.5, 28, 35]]) / torch.tensor([96, 64, 96, 64]),
    }
    torch.testing.assert_close(
        torch.stack(list(losses.values())), library_model.loss(batch)[0], rtol=1e-4, atol=0
    )


def test_ema_is_default_and_weights_key_selects_model(tmp_path):
    ema = build_library_model("yolov8")
    ema.model[0].bn.bias.data.fill_(0.5)
    path = save_checkpoint(tmp_path / "last.pt", build_library_model("yolov8"), ema)
    assert load_model(path).detector.model.model[0].bn.bias[0] == 0.5
    assert load_model(path, weights_key="model").detector.model.model[0].bn.bias[0] == 0
    with pytest.raises(LpldError, match=r"weights_key=student\. Choose from ema, model"):
        load_model(path, weights_key="student")


def test_weights_config_sets_predict_arguments(tmp_path):
    path = save_checkpoint(tmp_path / "source.pt", build_library_model("yolov8"))
    config = tmp_path / "config.yaml"
    config.write_text("{imgsz: 120, iou: 0.7, max_det: 12}")
    assert_parity(path, load_model(path, config).detector, imgsz=120, iou=0.7, max_det=12)
    config.write_text("augment: true")
    with pytest.raises(LpldError, match=r"augment is not a supported setting.*imgsz, conf, iou, max_det"):
        load_model(path, config)


class CustomLayer(nn.Identity):
    def __setstate__(self, state):
        raise AssertionError("loading ran the code of a class that the file names")


def set_other_task(model):
    from ultralytics.nn.tasks import SegmentationModel

    model.__class__ = SegmentationModel


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (set_other_task, "holds a SegmentationModel"),
        (
            lambda model: model.set_submodule("model.0.act", CustomLayer()),
            r"model\.0\.act is a .*CustomLayer",
        ),
        (lambda model: model.set_submodule("model.0.act", nn.ReLU()), r"model\.0\.act has type=ReLU"),
        (lambda model: setattr(model.model[1].bn, "eps", 0.1), r"model\.1\.bn has eps=0\.1"),
        (lambda model: model.model[1].bn.bias.data.fill_(torch.nan), r"model\.1\.bn\.bias holds NaN"),
        (lambda model: model.yaml.update(activation="print('evaluated')"), "activation=.*not supported"),
        (lambda model: model.yaml["head"][-1].__setitem__(2, "v10Detect"), "'v10Detect' is not supported"),
    ],
)
def test_unsupported_checkpoint_is_refused_by_name(edit, message, tmp_path):
    source = build_library_model("yolov8")
    edit(source)
    path = tmp_path / "edited.pt"
    torch.save({"model": source}, path)
    with pytest.raises(LpldError, match=message):
        load_model(path)


def test_yaml_in_model_file_is_validated(tmp_path):
    path = tmp_path / "model.safetensors"
    save_model(build_tiny_model("yolov8"), path)
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["lpld"])
    header["config"]["yaml"]["backbone"][0][2] = "TorchVision"  # this layer downloads weights
    save_file(load_file(path), tmp_path / "edited.safetensors", {"lpld": json.dumps(header)})
    with pytest.raises(LpldError, match="TorchVision"):
        load_model(tmp_path / "edited.safetensors")


def test_import_disables_network_features_and_leaves_user_settings(tmp_path):
    script = """
import os, torch
from PIL import Image
open_image = Image.open
import lpld.models.adapters.ultralytics.library
from ultralytics.utils import AUTOINSTALL, is_online
assert os.environ["YOLO_OFFLINE"] == "true" and not is_online() and not AUTOINSTALL
assert Image.open is open_image and "OMP_NUM_THREADS" not in os.environ
"""
    settings = tmp_path / "Ultralytics" / "settings.json"
    settings.parent.mkdir()
    settings.write_text('{"sync": true}')  # the library would migrate this file
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("YOLO", "OMP"))}
    environment["YOLO_CONFIG_DIR"] = str(tmp_path)
    root = Path(__file__).parents[3]
    result = subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert not result.stdout
    assert list(settings.parent.iterdir()) == [settings]
    assert settings.read_text() == '{"sync": true}'
