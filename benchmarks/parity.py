"""Compare detections and losses with Detectron2 and torchvision, after import and after export, in fp32.

python benchmarks/parity.py --python DETECTRON2_PYTHON --images DIR

Each check prints a line of JSON. The exit status is 1 if a check exceeds its tolerance.
"""

import argparse
import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import onnxruntime
import torch
from agreement import BOX_TOLERANCE, calibrate_random_weights, compare_detections, patch_randperm
from torchvision.models import detection
from torchvision.transforms.functional import to_tensor

import lpld
from lpld.box_ops import rescale_boxes
from lpld.data.images import find_images, load_image
from lpld.structures import Targets
from lpld.utils.console import console

BENCHMARK_DIRECTORY = Path(__file__).parent
MIN_MATCHED_FRACTION = 0.99
LOSS_TOLERANCE = 1e-4
ADAPTATION_OVERRIDES = (
    *("data.short_side=320", "trainer.max_epochs=1", "method=lpld", "optimizer.lr=1e-5"),
    *("guard.enabled=false", "logger=csv", "report=false", "precision=fp32"),
)
LPLD_AUTHORS_CONFIG = """
MODEL:
  WEIGHT: ""
  RPN: {POST_NMS_TOPK_TEST: 300, ANCHOR_SIZES: "(128, 256, 512)"}
  ROI_HEADS: {NUM_CLASSES: 8}
INPUT: {MIN_SIZE_TEST: 600}
"""


def run_process(*command):
    """Return the last line of the command's output."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    return process.stdout.splitlines()[-1]


def detect_with_lpld(model, image_paths):
    results = lpld.predict(model, image_paths, precision="fp32", accelerator="cpu")
    return [(prediction.boxes, prediction.scores, prediction.classes) for _, prediction in results]


@torch.no_grad()
def detect_with_torchvision(model, image_paths):
    outputs = [model([to_tensor(load_image(path))])[0] for path in image_paths]
    return [(output["boxes"], output["scores"], output["labels"] - 1) for output in outputs]


def detect_with_onnxruntime(onnx_path, resize, image_paths):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(onnx_path, options)
    detections = []
    for image in map(load_image, image_paths):
        resized = resize(image).float()
        boxes, scores, classes = session.run(None, {"image": resized.numpy()})
        boxes = rescale_boxes(torch.from_numpy(boxes), resized.shape[1:], (image.height, image.width))
        detections.append((boxes, scores, classes))
    return detections


def shuffle_like_detectron2(masks, count, generator):
    """Replaces the native sampler's shuffle with `torch.randperm` over each mask's true entries."""
    rows = []
    for mask in masks:
        indices = mask.nonzero()[:, 0]
        rows.append(torch.cat([indices[torch.randperm(len(indices))], indices.new_zeros(count)])[:count])
    return torch.stack(rows)


class ParityBenchmark:
    def __init__(self, detectron2_python, image_paths, directory):
        self.detectron2_python = detectron2_python
        self.directory = directory
        self.image_directory = directory / "images"
        self.image_directory.mkdir()
        self.image_paths = [Path(shutil.copy(path, self.image_directory)) for path in image_paths]
        self.has_failed = False

    def report_check(self, name, passed, details):
        self.has_failed |= not passed
        print(json.dumps({"check": name, "passed": passed, **details}), flush=True)

    def check_detections(self, name, expected, actual):
        agreement = compare_detections(expected, actual)
        total_count = max(agreement.expected_count, agreement.actual_count, 1)
        self.report_check(
            name, agreement.matched_count >= MIN_MATCHED_FRACTION * total_count, agreement._asdict()
        )

    def run_detectron2(self, *arguments):
        script = BENCHMARK_DIRECTORY / "detectron2_runner.py"
        return json.loads(run_process(self.detectron2_python, script, *arguments))

    @torch.no_grad()
    def check_losses(self, name, detector, config_path, weights_path):
        """The model's ten best detections serve as the ground truth."""
        image = detector.resize(load_image(self.image_paths[0]))
        detections = detector.predict([image])[0].detections
        targets = Targets(detections.boxes[:10], detections.classes[:10])
        sample_path = self.directory / "sample.pt"
        proposals_path = self.directory / "proposals.pt"
        torch.save((image, targets.boxes, targets.classes), sample_path)
        expected = self.run_detectron2(
            "compute_losses", config_path, weights_path, sample_path, proposals_path
        )
        expected_proposals = torch.load(proposals_path)

        # Rounding swaps proposals of nearly equal score, so the box head samples from Detectron2's.
        compute_rpn_losses = detector.rpn.compute_losses
        actual_proposals = []

        def substitute_proposals(*arguments):
            rpn_losses, proposals = compute_rpn_losses(*arguments)
            actual_proposals.extend(proposals)
            return rpn_losses, [expected_proposals]

        with (
            patch_randperm(),
            patch("lpld.models.faster_rcnn.sampling._shuffle_indices", shuffle_like_detectron2),
            patch.object(detector.rpn, "compute_losses", substitute_proposals),
        ):
            actual, _ = detector.compute_losses([image], [targets], torch.Generator())
        distances = torch.cdist(expected_proposals, actual_proposals[0], p=torch.inf)
        matched_count = int((distances.amin(1) <= BOX_TOLERANCE).sum())
        max_error = max(abs(actual[key].item() - value) for key, value in expected.items())
        self.report_check(
            f"{name}: losses",
            max_error <= LOSS_TOLERANCE and matched_count >= MIN_MATCHED_FRACTION * max(distances.shape),
            {
                "max_error": max_error,
                "expected": expected,
                "proposal_count": len(expected_proposals),
                "matched_count": matched_count,
            },
        )

    def check_round_trip(self, name, weights_path, classes, export_format):
        """Adapt for an epoch, then export to `export_format` and to ONNX."""
        run_directory = self.directory / name
        run_process(
            *(sys.executable, BENCHMARK_DIRECTORY.parent / "train.py", *ADAPTATION_OVERRIDES),
            *("dataset=custom", f"dataset.target={self.image_directory}", f"out={run_directory}"),
            *(f"weights={weights_path}", f"classes={classes}"),
        )
        model = lpld.load(run_directory)
        source_detector = lpld.load(run_directory / "source.safetensors").detector
        assert not model.detector.classifier.weight.equal(source_detector.classifier.weight), "no adaptation"
        actual = detect_with_lpld(model, self.image_paths)

        export_directory = run_directory / "export"
        exported_path, config_path, _ = lpld.export(model, export_format, export_directory)
        if export_format == "detectron2":
            expected = self.run_detectron2("detect_objects", config_path, exported_path, *self.image_paths)
        else:
            reference = getattr(detection, name)(weights_backbone=None, **json.loads(config_path.read_text()))
            reference.load_state_dict(torch.load(exported_path))
            expected = detect_with_torchvision(reference.eval(), self.image_paths)
        self.check_detections(f"{name}: adapted, in {export_format}", expected, actual)

        onnx_path = lpld.export(model, "onnx", export_directory)[0]
        expected = detect_with_onnxruntime(onnx_path, model.detector.resize, self.image_paths)
        self.check_detections(f"{name}: adapted, in onnxruntime", expected, actual)

    def check_detectron2_model(self, name, config_path, weights_path, classes):
        self.run_detectron2("write_random_weights", config_path, weights_path, self.image_paths[0])
        expected = self.run_detectron2("detect_objects", config_path, weights_path, *self.image_paths)
        actual = detect_with_lpld(lpld.load(weights_path, classes=classes), self.image_paths)  # by its preset
        self.check_detections(f"{name}: imported", expected, actual)
        detector = lpld.load(weights_path, classes=classes, config=config_path).detector
        self.check_losses(name, detector, config_path, weights_path)
        self.check_round_trip(name, weights_path, classes, "detectron2")

    def check_c4(self):
        config_path = self.directory / "authors.yaml"
        config_path.write_text(LPLD_AUTHORS_CONFIG)
        self.check_detectron2_model("R50-C4", config_path, self.directory / "c4.pth", "cityscapes")

    def check_fpn(self):
        config_path = self.run_detectron2("get_zoo_fpn_config")
        self.check_detectron2_model("R50-FPN", config_path, self.directory / "fpn.pkl", "coco")

    def check_torchvision(self):
        weights_path = self.directory / "torchvision.pth"
        for name in ("fasterrcnn_resnet50_fpn", "fasterrcnn_resnet50_fpn_v2"):
            torch.manual_seed(0)
            reference = getattr(detection, name)(weights_backbone=None).eval()
            calibrate_random_weights(
                reference, partial(detect_with_torchvision, reference, self.image_paths[:1])
            )
            torch.save(reference.state_dict(), weights_path)
            expected = detect_with_torchvision(reference, self.image_paths)
            actual = detect_with_lpld(lpld.load(weights_path, classes="coco"), self.image_paths)
            self.check_detections(f"{name}: imported", expected, actual)
            self.check_round_trip(name, weights_path, "coco", "torchvision")


def main():
    groups = ["c4", "fpn", "torchvision"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", required=True, help="an interpreter that has Detectron2")
    parser.add_argument("--images", type=Path, required=True, help="a directory of photos")
    parser.add_argument("--image-count", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    arguments = parser.parse_args()
    console.quiet = True
    image_paths = find_images(arguments.images)[: arguments.image_count]
    with TemporaryDirectory() as directory:
        benchmark = ParityBenchmark(arguments.python, image_paths, Path(directory))
        for group in arguments.only:
            getattr(benchmark, f"check_{group}")()
    sys.exit(int(benchmark.has_failed))


if __name__ == "__main__":
    main()
