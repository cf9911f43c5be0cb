import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from lpld.models.optimizations.cuda import are_kernels_available
from tests.helpers import ROOT
from tests.models.faster_rcnn.build import generate_boxes
from tests.models.optimizations import simulated_gpu

# Box count, valid count, group count, max count.
SMALL_NMS_CASES = [(1, 1, 1, 1), (9, 0, 1, 4), (700, 650, 1, 700), (700, 700, 3, 200)]
LARGE_NMS_CASES = [(12000, 12000, 1, 2000), (2400, 900, 8, 100)]


def assert_nms_matches_torchvision(device, nms_cases):
    from lpld.models.optimizations.cuda.kernels import compute_greedy_nms

    for box_count, valid_count, group_count, max_count in nms_cases:
        generator = torch.Generator().manual_seed(box_count)
        boxes = generate_boxes(box_count, 300, 200, generator).clamp(min=0)
        groups = torch.randint(group_count, (box_count,), generator=generator)
        inputs = (boxes, groups, torch.tensor(valid_count))
        actual = compute_greedy_nms(*(tensor.to(device) for tensor in inputs), 0.5, max_count)
        assert actual.cpu().equal(simulated_gpu.compute_greedy_nms(*inputs, 0.5, max_count))


@pytest.mark.gpu
def test_nms_on_gpu():
    assert_nms_matches_torchvision("cuda", SMALL_NMS_CASES + LARGE_NMS_CASES)


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_nms_in_triton_interpreter():
    code = f"import {__name__} as tests; tests.assert_nms_matches_torchvision('cpu', tests.SMALL_NMS_CASES)"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True)


def test_missing_triton_is_reported(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, simulated_gpu.KERNELS_MODULE, None)
    assert not are_kernels_available.__wrapped__(torch.device("cuda"))
    assert "Triton does not work here" in "".join(capsys.readouterr())
