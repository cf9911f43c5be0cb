"""lpld_loss.json holds inputs, and what the authors' released code returns for them."""

import json

import pytest
import torch
import torch.nn.functional as F

from lpld.box_ops import decode_boxes
from lpld.config.method import LPLD, Lpl
from lpld.methods.losses.lpl import compute_lpld_loss
from lpld.methods.pseudo_labels import (
    compute_mining_statistics,
    mine_low_confidence_labels,
    select_hpl,
    select_uncertain_boxes,
)
from lpld.structures import Candidates, Detections
from tests.helpers import ROOT

CASES = json.loads((ROOT / "tests/fixtures/lpld_loss.json").read_text())


def build_candidates(case, role):
    proposals = torch.tensor(case["proposals"])
    deltas = torch.tensor(case["teacher_deltas"]).view(len(proposals), -1, 4)
    boxes = decode_boxes(proposals[:, None], F.pad(deltas, (0, 0, 0, 1)), (10, 10, 5, 5))
    return Candidates(
        boxes, torch.tensor(case[f"{role}_logits"]), proposals, torch.tensor(case[f"{role}_embeddings"])
    )


def mine_case(case, **thresholds):
    hpl_boxes = torch.tensor(case["hpl_boxes"]).view(-1, 4)
    statistics = compute_mining_statistics(build_candidates(case, "teacher"), hpl_boxes)
    return mine_low_confidence_labels(statistics, Lpl(**thresholds))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_lpl_and_loss_match_released_code(case):
    indices = mine_case(case).after_lc.nonzero()[:, 0]
    assert indices.tolist() == case["lpl_indices"]
    loss = compute_lpld_loss(
        build_candidates(case, "student")[indices], build_candidates(case, "teacher")[indices]
    )
    assert LPLD.terms["distillation"] * loss.item() == pytest.approx(case["loss"], rel=1e-5)


def test_tau_lc_of_one_over_k_passes_everything():
    masks = mine_case(CASES[0], tau_lc=1 / 3)
    assert masks.after_lc.equal(masks.after_bg)
    assert mine_case(CASES[0]).after_lc.sum() < masks.after_bg.sum()


def test_cosine_distance_has_no_gradient():
    student_output = build_candidates(CASES[0], "student")
    student_output.embeddings.requires_grad_()
    student_output.logits.requires_grad_()
    compute_lpld_loss(student_output, build_candidates(CASES[0], "teacher")).backward()
    assert student_output.embeddings.grad is None
    assert student_output.logits.grad.abs().sum() > 0


def test_hpl_threshold_is_exclusive():
    detections = Detections(torch.zeros(3, 4), torch.tensor([0.9, 0.75, 0.5]), torch.tensor([2, 1, 0]))
    assert select_hpl(detections, 0.75).classes.tolist() == [2]


def test_duplicates_are_neither_hpl_nor_ignored():
    boxes = torch.tensor([[left, 0.0, left + 10, 10] for left in (0, 1, 20, 40)])
    detections = Detections(boxes, torch.tensor([0.9, 0.8, 0.3, 0.1]), torch.zeros(4, dtype=torch.long))
    hpl = select_hpl(detections, 0.7, nms_iou=0.5)
    assert hpl.boxes.equal(boxes[:1])
    assert select_uncertain_boxes(detections, hpl, 0.2).equal(boxes[2:3])
    assert select_uncertain_boxes(detections, hpl[:0], 0.2).equal(boxes[:3])
