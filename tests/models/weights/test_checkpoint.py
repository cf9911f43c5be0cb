"""Containers, the choice among several detectors, and stored class names."""

import argparse
import collections
import pickle
import re

import numpy as np
import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from lpld.data.classes import resolve_class_names
from lpld.models.checkpoint import read_checkpoint
from lpld.models.class_names import fit_class_names
from lpld.models.loading import load_model
from lpld.models.model_file import have_equal_weights
from lpld.utils.errors import LpldError
from tests.models.weights.helpers import CLASSES, save_checkpoint

TENSOR_NAME = "rpn.head.cls_logits.bias"
STUDENT = {TENSOR_NAME: torch.tensor(1)}
TEACHER = {TENSOR_NAME: torch.tensor(2)}


def add_prefix(prefix, state_dict):
    return {f"{prefix}.{name}": tensor for name, tensor in state_dict.items()}


def test_containers_are_recognised_by_content(small_model, small_export, tmp_path):
    state_dict, config_path = small_export
    arrays = {"model": {name: tensor.numpy() for name, tensor in state_dict.items()}, "__author__": "a zoo"}
    path = tmp_path / "weights.bin"
    writers = [
        lambda: path.write_bytes(pickle.dumps(arrays, protocol=2).replace(b"._core.", b".core.")),
        lambda: path.write_bytes(pickle.dumps(arrays, protocol=5)),
        lambda: torch.save(arrays | {"best": np.float32(0.5)}, path),
        lambda: torch.save({"state_dict": add_prefix("module", state_dict)}, path),
        lambda: save_file(state_dict, path),
    ]
    for write_weights in writers:
        write_weights()
        assert have_equal_weights(load_model(path, config_path, CLASSES).detector, small_model.detector)
        path.write_bytes(path.read_bytes()[:100_000])
        with pytest.raises(LpldError, match=r"weights.bin: .*truncated"):
            load_model(path, config_path, CLASSES)


@pytest.mark.parametrize(
    ("content", "student_key"),
    [
        pytest.param({"model": STUDENT, "ema": add_prefix("model", TEACHER)}, "model", id="aldi"),
        pytest.param(
            {"model": add_prefix("modelTeacher", TEACHER) | add_prefix("modelStudent", STUDENT)},
            "student",
            id="unbiased_teacher",
        ),
        pytest.param(
            {"model": STUDENT, "model_ema": add_prefix("module", TEACHER)}, "model", id="torchvision"
        ),
        pytest.param({"state_dict": STUDENT, "state_dict_ema": TEACHER}, "state_dict", id="timm"),
        pytest.param(
            {"state_dict": add_prefix("net", TEACHER), "current_model_state": add_prefix("net", STUDENT)},
            "current_model_state",
            id="lightning_weight_averaging",
        ),
        pytest.param(
            {"state_dict": STUDENT, "callbacks": {"EMACallback": {"weights": TEACHER}}},
            "state_dict",
            id="lightning_callback",
        ),
        pytest.param(
            {"ema": add_prefix("online_model", STUDENT) | add_prefix("ema_model", TEACHER)},
            "online_model",
            id="ema_pytorch",
        ),
        pytest.param(STUDENT | add_prefix("teacher", TEACHER), ".", id="nested_teacher"),
    ],
)
def test_teacher_or_ema_is_the_default(content, student_key, tmp_path):
    path = save_checkpoint(content, tmp_path / "a.pth")
    checkpoint = read_checkpoint(path)
    assert checkpoint.tensors == TEACHER
    (suggested_key,) = re.findall(r"weights_key=(\S+) selects another", checkpoint.assumptions[0])
    assert read_checkpoint(path, suggested_key).tensors == STUDENT
    assert read_checkpoint(path, student_key).tensors == STUDENT


def test_selected_teacher_is_loaded_and_announced(small_model, small_export, tmp_path, capsys):
    state_dict, config_path = small_export
    zeros = {name: torch.zeros(()).expand_as(tensor) for name, tensor in state_dict.items()}
    path = save_checkpoint({"model": zeros, "ema": add_prefix("model", state_dict)}, tmp_path / "a.pth")
    assert have_equal_weights(load_model(path, config_path, CLASSES).detector, small_model.detector)
    assert "the teacher or EMA under `ema.model` is meant" in capsys.readouterr().out
    assert not load_model(path, config_path, CLASSES, "model").detector.classifier.weight.any()


def test_ambiguous_or_unknown_key_lists_the_choices(tmp_path):
    path = save_checkpoint({"day": STUDENT, "schema": TEACHER}, tmp_path / "a.pth")
    for weights_key in (None, "teacher"):
        with pytest.raises(LpldError, match=r"a.pth: .*weights_key=day or weights_key=schema"):
            read_checkpoint(path, weights_key)
    with pytest.raises(LpldError, match="leave weights_key= out"):
        read_checkpoint(save_checkpoint({"model": STUDENT}, path), "ema")


@pytest.mark.parametrize(
    "metadata",
    [
        {"data": {"CLASSES": ["__background__", "car", "person"]}},
        {"class_names": ("car", "person", "background")},
        {"classes": np.array(["car", "person"])},
        {"args": argparse.Namespace(classes=["car", "person"])},
        {"class_to_idx": collections.defaultdict(int, person=2, car=1)},
        {"id2label": {"1": "car", "0": "BG", "2": "person"}},
        {"categories": [{"id": 2, "name": "person"}, {"id": 1, "name": "car"}]},
        {"hyper_parameters": AttributeDict(class_names=["car", "person"])},
        {"hyper_parameters": {"cfg": OmegaConf.create({"data": {"names": ["car", "person"]}, "lr": 0.1})}},
        {"hyper_parameters": OmegaConf.create({"names": {0: "car", 1: "person"}})},
        {"classes": ["car", "person"], "logger": {"names": ["loss", "lr", "epoch"]}},
    ],
)
def test_stored_class_names_are_used(metadata, tmp_path):
    checkpoint = read_checkpoint(save_checkpoint({"state_dict": STUDENT} | metadata, tmp_path / "a.ckpt"))
    assert checkpoint.resolve_classes(None, 2) == ("car", "person")
    assert checkpoint.resolve_classes(("a", "b"), 2) == ("a", "b")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"classes": ["a", "b", "c"]}, r"stores the names \[a,b,c\]"),
        ({"classes": ["a", "b"], "names": ["b", "a"]}, r"\[a,b\] and \[b,a\]"),
        ({"id2label": {1: "a", 5: "b"}}, "carries no names"),
    ],
)
def test_unusable_stored_names_require_classes(metadata, message, tmp_path):
    checkpoint = read_checkpoint(save_checkpoint({"model": STUDENT} | metadata, tmp_path / "a.pth"))
    with pytest.raises(LpldError, match=f"{message}.*classes="):
        checkpoint.resolve_classes(None, 2)


def test_background_name_is_not_a_class():
    assert fit_class_names(["__background__", "car", "person"], 2, "a.pth") == ("car", "person")
    with pytest.raises(LpldError, match="has 2 classes besides the background, but classes= names 1"):
        fit_class_names(["__background__", "car"], 2, "a.pth")


def test_torchvision_coco_categories_equal_the_coco_preset():
    categories = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    names = fit_class_names(resolve_class_names(categories), 90, "a.pth")
    assert names == fit_class_names(resolve_class_names("coco"), 90, "a.pth")
    assert names[10:13] == ("fire hydrant", "unused 12", "stop sign")
