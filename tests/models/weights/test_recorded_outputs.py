"""Imported weights against outputs of the real Detectron2, which benchmarks/record_detectron2.py recorded."""

import json
from pathlib import Path

import pytest
import torch

from benchmarks.agreement import generate_state_dict
from lpld.models.loading import load_model
from lpld.resizing import convert_to_tensor
from lpld.structures import Targets
from tests.models.weights.helpers import (
    CLASSES,
    assert_same_detections,
    create_image,
    detect_objects,
    save_checkpoint,
    write_file,
)


@pytest.mark.parametrize("name", ["c4", "fpn"])
def test_detections_and_losses_match_detectron2(name, tmp_path):
    recording = json.loads((Path(__file__).parent / f"recorded/{name}.json").read_text())
    write_file(recording["config"], tmp_path / "config.yaml")
    path = save_checkpoint({"model": generate_state_dict(recording["shapes"])}, tmp_path / "model_final.pth")
    detector = load_model(path, classes=CLASSES).detector

    assert_same_detections(recording["detections"], detect_objects(detector))

    targets = Targets(*map(torch.tensor, recording["targets"]))
    with torch.no_grad():
        losses, _ = detector.compute_losses([convert_to_tensor(create_image())], [targets], torch.Generator())
    assert {key: loss.item() for key, loss in losses.items()} == pytest.approx(recording["losses"], rel=1e-4)
