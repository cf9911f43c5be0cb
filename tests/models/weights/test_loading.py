"""Routing by content, and the refusal of files that cannot be loaded."""

import gzip
import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch
from torchvision.models import detection

from lpld.models.checkpoint import read_checkpoint
from lpld.models.export import export_model
from lpld.models.loading import load_model
from lpld.models.recognition import get_checkpoint_family
from lpld.utils.errors import LpldError
from tests.models.weights.helpers import CLASSES, save_checkpoint, write_file


class PickledCall:
    """An ordinary unpickler would call `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self.reduction = (function, arguments)

    def __reduce__(self):
        return self.reduction


def test_home_directory_is_expanded(run_directory, monkeypatch):
    monkeypatch.setenv("HOME", str(run_directory.parent))
    assert load_model("~/run").classes == CLASSES


def test_model_file_accepts_only_new_class_names(run_directory):
    assert load_model(run_directory, classes=["a", "b", "c"]).classes == ("a", "b", "c")
    with pytest.raises(LpldError, match=r"has 3 classes.*names 20"):
        load_model(run_directory, classes="voc")
    with pytest.raises(LpldError, match="Leave weights_config= out"):
        load_model(run_directory, "config.yaml")
    with pytest.raises(LpldError, match="Leave weights_key= out"):
        load_model(run_directory, weights_key="ema")


def build_resnet_faster_rcnn(backbone_name):
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name=backbone_name, weights=None)
    return detection.FasterRCNN(backbone, num_classes=3)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("resnet50", "faster_rcnn"),
        ("maskrcnn_resnet50_fpn_v2", "faster_rcnn"),
        ("resnet101", "torchvision"),
        ("resnext50_32x4d", "torchvision"),
        ("fasterrcnn_mobilenet_v3_large_fpn", "torchvision"),
        ("retinanet_resnet50_fpn", "torchvision"),
        ("fcos_resnet50_fpn", "torchvision"),
    ],
)
def test_torchvision_model_is_routed_to_its_family(name, family, tmp_path):
    with torch.device("meta"):
        builder = getattr(detection, name, None)
        model = builder(weights_backbone=None) if builder else build_resnet_faster_rcnn(name)
    path = save_checkpoint({"model": model.state_dict()}, tmp_path / "a.pth")
    assert get_checkpoint_family(path, read_checkpoint(path).tensors) == family


@pytest.mark.parametrize("save", [torch.save, pickle.dump])
@pytest.mark.parametrize("function", [os.mkdir, shutil.rmtree])
def test_pickled_function_is_not_called(save, function, tmp_path):
    (tmp_path / "rmtree").mkdir()
    with (tmp_path / "a.pth").open("wb") as file:
        save({"model": PickledCall(function, str(tmp_path / function.__name__))}, file)
    with pytest.raises(LpldError, match=rf"a.pth: .*holds a Python object \(\w+.{function.__name__}\)"):
        load_model(tmp_path / "a.pth")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.pth", "rmtree"]


def test_pickled_object_beside_the_weights_is_inert(small_export, tmp_path):
    state_dict, config_path = small_export
    (tmp_path / "data").mkdir()
    content = {"model": state_dict, "callback": PickledCall(shutil.rmtree, str(tmp_path / "data"))}
    assert load_model(save_checkpoint(content, tmp_path / "a.pth"), config_path, CLASSES).classes == CLASSES
    assert (tmp_path / "data").exists()


def test_object_array_is_not_built_from_raw_bytes(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(PickledCall(np.ndarray, (1,), "O", bytes(8))))
    with pytest.raises(LpldError, match="holds a Python object"):
        load_model(tmp_path / "a.pkl")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a weights file"),
        (b"conv1.weight\nbn1.weight\n", "not a weights file"),
        (b"<!DOCTYPE html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (gzip.compress(b"weights", mtime=0), "gzip archive"),
    ],
)
def test_other_file_type_is_named(content, message, tmp_path):
    (tmp_path / "a.pth").write_bytes(content)
    with pytest.raises(LpldError, match=f"a.pth: .*{message}"):
        load_model(tmp_path / "a.pth")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_deployment_formats_and_archives_are_named(small_model, tmp_path):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(tmp_path / "script.pt")
    export_model(small_model, "onnx", tmp_path)[0].rename(tmp_path / "graph.pt")
    with zipfile.ZipFile(tmp_path / "archive.pt", "w") as archive:
        archive.writestr("best.pt", "")
    for name, message in (("script.pt", "TorchScript"), ("graph.pt", "ONNX"), ("archive.pt", "Extract it")):
        with pytest.raises(LpldError, match=f"{name}: .*{message}"):
            load_model(tmp_path / name)


@pytest.mark.parametrize(
    ("tensor_name", "message"),
    [
        ("state_dict.rpn_head.rpn_conv.weight", "MMDetection"),
        ("state_dict.bbox_head.retina_cls.weight", "MMDetection"),
        ("model.24.anchors", "YOLOv5"),
        ("model.22.dfl.conv.weight", r"state dict of an Ultralytics model.*best\.pt"),
        ("class_labels_classifier.weight", "transformers detector.*save_pretrained"),
        ("model.transformer.decoder.norm.weight", "DETR variant"),
        ("head.classification_head.module_list.0.weight", "SSD"),
        ("model.head.cls_subnet.0.weight", "RetinaNet or FCOS of Detectron2"),
        ("fc.weight", "image classifier"),
        ("conv1.weight", "no detector.*conv1.weight"),
    ],
)
def test_other_model_family_is_named(tensor_name, message, tmp_path):
    with pytest.raises(LpldError, match=f"a.pth: .*{message}"):
        load_model(save_checkpoint({tensor_name: torch.ones(1)}, tmp_path / "a.pth"))


def test_training_checkpoint_refers_to_its_run(finished_run):
    with pytest.raises(LpldError, match=r"training checkpoint of lpld. Give the run's directory"):
        load_model(next(finished_run.glob("checkpoints/*.ckpt")))


def test_directory_without_a_model_lists_its_weights(tmp_path):
    with pytest.raises(LpldError, match=r"has no model.safetensors. Give a weights file"):
        load_model(tmp_path)
    write_file("", tmp_path / "weights/best.pt")
    with pytest.raises(LpldError, match=f"Name a file: weights={tmp_path}/weights/best.pt"):
        load_model(tmp_path)
    with pytest.raises(LpldError, match=r"missing.pth: cannot be read"):
        load_model(tmp_path / "missing.pth")
