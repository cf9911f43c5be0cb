from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from lpld.analysis import detections
from lpld.analysis.builder import build_analysis
from lpld.analysis.candidates import CandidateAnalysis
from lpld.analysis.schema import SIZE_EDGES, FunnelStage, MiningFunnel
from lpld.config.method import Lpl
from lpld.evaluation.scores import match_split
from lpld.methods.losses.lpl import LplDistillationLoss
from tests.evaluation.build import DIFFICULT, NORMAL, create_labels, create_prediction, create_split
from tests.report.build import (
    HPL_THRESHOLD,
    create_image_result,
    create_inference_result,
    remove_labels,
    write_split,
)

CLASSES = ("a", "b")


def analyze_candidates(split, *image_results, hpl_threshold=HPL_THRESHOLD, kept_classes=None):
    result = create_inference_result(*image_results, kept_classes=kept_classes)
    return CandidateAnalysis(split, result, CLASSES, hpl_threshold)


def get_nonzero_bins(histogram):
    return {(i, j): histogram[i][j] for i, j in np.argwhere(histogram).tolist()}


@pytest.mark.parametrize("class_agnostic", [False, True])
def test_funnel_of_a_known_image(split, class_agnostic):
    funnel = analyze_candidates(split, create_image_result(class_agnostic=class_agnostic)).compute_funnel(
        Lpl()
    )
    stages = [FunnelStage(5, 3, 1), FunnelStage(4, 2, 1), FunnelStage(3, 2, 1), FunnelStage(2, 1, 1)]
    assert funnel == MiningFunnel(images=1, hpl=1, missed=1, stages=stages)
    assert (funnel.lpl_per_image, funnel.lpl_agreement, funnel.lpl_recovery) == (2, 50, 100)


def test_objects_are_recovered_per_image(split):
    funnel = analyze_candidates(split, create_image_result(), create_image_result()).compute_funnel(Lpl())
    assert (funnel.missed, funnel.stages[-1]) == (2, FunnelStage(4, 2, 2))


def test_object_matched_by_an_hpl_is_not_recovered(split):
    funnel = analyze_candidates(split, create_image_result(0.8)).compute_funnel(Lpl(tau_iou=1))
    assert (funnel.missed, funnel.stages[-1]) == (0, FunnelStage(3, 2, 0))


def test_object_outside_kept_classes_is_not_missed(split):
    assert (
        analyze_candidates(split, create_image_result(), kept_classes=(0,)).compute_funnel(Lpl()).missed == 0
    )


def test_image_without_hpl_has_no_lpl(split):
    funnel = analyze_candidates(split, create_image_result(), hpl_threshold=0.95).compute_funnel(Lpl())
    assert (funnel.lpl_per_image, funnel.lpl_agreement) == (0, None)


@pytest.mark.parametrize(("nms_iou", "expected"), [(None, 4), (0.5, 2)])
def test_hpl_nms_removes_duplicates(split, nms_iou, expected):
    result = create_image_result()
    duplicated = result._replace(detections=result.detections[[0, 0]])
    inference_results = {"teacher": create_inference_result(duplicated, duplicated)}
    analysis = build_analysis(split, inference_results, CLASSES, HPL_THRESHOLD, Lpl(), hpl_nms_iou=nms_iou)
    assert analysis.models["teacher"].mining.hpl == expected


def test_image_without_candidates(split):
    result = create_image_result()
    empty = result._replace(candidates=result.candidates[:0], detections=result.detections[:0])
    assert analyze_candidates(split, empty).compute_funnel(Lpl()) == MiningFunnel(
        1, 0, 2, [FunnelStage(0, 0, 0)] * 4
    )


def test_funnel_without_labels_only_counts_boxes(tmp_path):
    funnel = analyze_candidates(write_split(tmp_path, labelled=False), create_image_result()).compute_funnel(
        Lpl()
    )
    assert funnel == MiningFunnel(1, 1, None, [FunnelStage(count, None, None) for count in (5, 4, 3, 2)])


def test_candidates_on_unlabelled_images_are_not_errors(split):
    expected = analyze_candidates(split, create_image_result())
    actual = analyze_candidates(remove_labels(split, 1), create_image_result(), create_image_result())
    assert actual.compute_histogram() == expected.compute_histogram()
    funnel = actual.compute_funnel(Lpl())
    assert (funnel.images, funnel.lpl_per_image, funnel.lpl_agreement, funnel.lpl_recovery) == (2, 2, 50, 100)


@pytest.mark.parametrize("lpl", [Lpl(), Lpl(tau_lc=0.5), Lpl(tau_bg=0.5), Lpl(tau_iou=1, tau_bg=1, tau_lc=0)])
def test_last_stage_equals_the_selection_in_training(split, lpl):
    result = create_image_result()
    selected = LplDistillationLoss(lpl).select_candidates(result.candidates, result.detections[:1])
    assert analyze_candidates(split, result).compute_funnel(lpl).stages[-1].boxes == len(selected) > 0


def test_candidates_are_binned_by_reference_iou_and_confidence(split):
    # IoU 1, 0 (crowds are excluded), 1, 1/3, 1; confidence 0.987, 0, 0.307, 0.721, 0.265.
    expected = {(19, 19): 1, (0, 0): 1, (19, 6): 1, (6, 14): 1, (19, 5): 1}
    assert get_nonzero_bins(analyze_candidates(split, create_image_result()).compute_histogram()) == expected


@pytest.fixture
def matches():
    labels = create_labels(
        (0, 0, 0, 16, 64, NORMAL),
        (0, 100, 0, 140, 10, NORMAL),
        (0, 0, 100, 9000, 105, NORMAL),
        (0, 200, 200, 300, 300, DIFFICULT),
    )
    prediction = create_prediction(
        (0, 0, 0, 16, 64, 0.9), (0, 400, 400, 420, 420, 0.8), (0, 100, 0, 140, 10, 0.4)
    )
    return match_split(create_split(["a"], labels), [prediction], ["a"])["a"]


def test_size_histograms(matches):
    true_positives, false_negatives = detections.compute_size_histograms([matches])
    get_bin = SIZE_EDGES.index
    assert get_nonzero_bins(true_positives) == {(get_bin(16), get_bin(64)): 1}
    assert get_nonzero_bins(false_negatives) == {(get_bin(32), get_bin(8)): 1, (get_bin(4096), 0): 1}


def test_precision_curve_is_interpolated(matches):
    assert detections.compute_precision_curve(matches) == [1] * 17 + [0.6667] * 17 + [0] * 17


def test_detection_counts():
    before = create_prediction((0, 0, 0, 10, 10, 0.9), (0, 20, 20, 30, 30, 0.9), (0, 50, 50, 60, 60, 0.2))
    after = create_prediction((0, 0, 0, 10, 11, 0.6), (1, 20, 20, 30, 30, 0.9), (0, 50, 50, 60, 60, 0.7))
    changes = [
        detections.count_changed_detections(before, other) for other in (before, after, create_prediction())
    ]
    assert changes == [0, 3, 2]
    assert detections.count_confident_detections([before, after], "abc") == {"a": 4, "b": 1, "c": 0}
    assert detections.count_confident_detections([before, after], "aba", kept_classes=(0, 2)) == {"a": 4}


def test_examples_show_changed_detections_and_mined_boxes(split):
    inference_results = {
        "source": create_inference_result(create_image_result(), create_image_result()),
        "teacher": create_inference_result(create_image_result(0.8), create_image_result()),
    }
    analysis = build_analysis(split, inference_results, CLASSES, HPL_THRESHOLD, Lpl())
    (changed,) = analysis.most_changed
    assert (changed.name, [box.name for box in changed.labels]) == ("0.png", ["a", "b", "a"])
    assert changed.boxes == {
        "source": [(0, 0, 40, 40, "a", 0.9)],
        "teacher": [(0, 0, 40, 40, "a", 0.9), (100, 100, 140, 140, "b", 0.8)],
    }
    mined = analysis.most_lpl[0]
    assert (mined.name, [len(boxes) for boxes in mined.boxes.values()]) == ("1.png", [1, 4, 2])
    assert mined.boxes["LPL"] == [(100, 100, 140, 140, "b", 0.982), (100, 100, 140, 140, "a", 0.953)]


def test_thumbnails_use_the_intensity_range(split):
    Image.fromarray(np.full((200, 200), 7600, np.uint16)).save(split.samples[0].path)
    result = create_inference_result(create_image_result(), create_image_result())
    analysis = build_analysis(split, {"teacher": result}, CLASSES, HPL_THRESHOLD, Lpl(), (7000, 8000))
    thumbnail = Image.open(BytesIO(b64decode(analysis.evenly_spaced[0].jpeg)))
    assert np.mean(thumbnail) == pytest.approx(0.6 * 255, abs=1)
