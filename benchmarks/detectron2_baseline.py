"""The speed baseline: the computation of the released LPLD code, on stock Detectron2 0.6.

Run it with an interpreter that has Detectron2. It does not import lpld. The last line of output is JSON.

    init     Write a random R50-C4 checkpoint that yields pseudo labels on the given images.
    detect   Time inference, and write rows of file_name, category_id (from 0), bbox (x, y, w, h) and score.
    step     Time adaptation steps. Loading and augmentation are excluded.
    voc-ap   Score such rows with Detectron2's PASCAL VOC evaluation.
"""

import argparse
import json
import logging
import resource
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import get_cfg
from detectron2.data import detection_utils, transforms
from detectron2.evaluation.pascal_voc_evaluation import voc_eval
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import GeneralizedRCNN, build_model
from detectron2.structures import Boxes, BoxMode, Instances, pairwise_iou
from detectron2.utils.events import EventStorage
from torch import Tensor, nn

# The paper's settings.
HPL_THRESHOLD = 0.7
MAX_LPL_IOU = 0.4
MAX_LPL_BACKGROUND = 0.99
MIN_LPL_CONFIDENCE = 0.9
DISTILLATION_WEIGHT = 0.1

LEARNING_RATE = 1e-6  # keeps the pseudo labels of a random model stable
CALIBRATION_IMAGE_COUNT = 2
CONFIDENT_PROPOSALS_PER_IMAGE = 20  # of the random model, before NMS
OUTPUT_STDS = {"objectness_logits": 2.0, "anchor_deltas": 0.3, "cls_score": 2.5, "bbox_pred": 0.5}
RESIDUAL_GAIN = 0.2


class RoiOutputs(NamedTuple):
    embeddings: Tensor  # (R, 2048)
    logits: Tensor  # (R, K + 1)
    deltas: Tensor  # (R, 4 K)


def build_detector(class_count: int, device: str, weights: Path | None = None) -> GeneralizedRCNN:
    config = get_cfg()
    config.merge_from_list(
        [
            *("MODEL.DEVICE", device),
            *("MODEL.ROI_HEADS.NUM_CLASSES", class_count),
            *("MODEL.ANCHOR_GENERATOR.SIZES", [[128, 256, 512]]),
            *("MODEL.RPN.POST_NMS_TOPK_TEST", 300),
        ]
    )
    detector = build_model(config).eval()
    if weights is not None:
        detector.load_state_dict(torch.load(weights, weights_only=True)["model"])
    return detector


def read_inputs(directory: Path, max_count: int | None) -> Iterator[dict]:
    """Detectron2's model inputs for the first images of `directory`, with a short side of 600."""
    augmentation = transforms.ResizeShortestEdge(600, max_size=1333)
    paths = [path for path in sorted(directory.iterdir()) if path.suffix.lower() in (".jpg", ".jpeg", ".png")]
    for path in paths[:max_count]:
        original = detection_utils.read_image(str(path), format="BGR")
        resized = transforms.AugInput(original)
        augmentation(resized)
        height, width, _ = original.shape
        image = torch.tensor(resized.image.copy()).permute(2, 0, 1).contiguous()
        yield {"image": image, "height": height, "width": width, "file_name": path.name}


def run_box_head(detector: GeneralizedRCNN, features: dict[str, Tensor], proposals: Boxes) -> RoiOutputs:
    heads = detector.roi_heads
    embeddings = heads.res5(heads.pooler([features["res4"]], [proposals])).mean(dim=(2, 3))
    return RoiOutputs(*(tensor.float() for tensor in (embeddings, *heads.box_predictor(embeddings))))


def mine_low_confidence_labels(
    teacher: GeneralizedRCNN, proposals: Boxes, outputs: RoiOutputs, hpl_boxes: Boxes
) -> Tensor:
    """The indices of the proposals that become LPL."""
    if not len(hpl_boxes):
        return proposals.tensor.new_zeros(0, dtype=torch.long)
    deltas = F.pad(outputs.deltas, (0, 4)).unflatten(1, (-1, 4))  # the background keeps its proposal
    best_deltas = deltas.take_along_dim(outputs.logits.argmax(1)[:, None, None], dim=1)[:, 0]
    boxes = teacher.roi_heads.box_predictor.box2box_transform.apply_deltas(best_deltas, proposals.tensor)
    is_lpl = pairwise_iou(hpl_boxes, Boxes(boxes)).max(0).values <= MAX_LPL_IOU
    is_lpl &= F.softmax(outputs.logits, dim=1)[:, -1] <= MAX_LPL_BACKGROUND
    is_lpl &= F.softmax(outputs.logits[:, :-1], dim=1).max(1).values >= MIN_LPL_CONFIDENCE
    return is_lpl.nonzero()[:, 0]


def compute_distillation_loss(student: RoiOutputs, teacher: RoiOutputs, indices: Tensor) -> Tensor:
    """Eq. 8: the KL divergence over the foreground classes, weighted by the embeddings' cosine distance."""
    with torch.no_grad():
        weights = 1 - F.cosine_similarity(student.embeddings[indices], teacher.embeddings[indices])
    student_log_probabilities = F.log_softmax(student.logits[indices], dim=1)[:, :-1]
    teacher_log_probabilities = F.log_softmax(teacher.logits[indices, :-1], dim=1)
    kl = F.kl_div(student_log_probabilities, teacher_log_probabilities, reduction="none", log_target=True)
    return DISTILLATION_WEIGHT * (weights * kl.sum(1)).mean()


def compute_losses(
    student: GeneralizedRCNN, teacher: GeneralizedRCNN, weak_view: Tensor, strong_view: Tensor
) -> tuple[dict[str, Tensor], tuple[int, int]]:
    """The losses of one step, and the numbers of HPL and LPL."""
    with torch.no_grad():
        weak_batch = teacher.preprocess_image([{"image": weak_view}])
        teacher_features = teacher.backbone(weak_batch.tensor)
        instances, _ = teacher.proposal_generator(weak_batch, teacher_features)
        proposals = instances[0].proposal_boxes
        outputs = run_box_head(teacher, teacher_features, proposals)
        detections = teacher.roi_heads.box_predictor.inference((outputs.logits, outputs.deltas), instances)[0]
        hpl = detections[0][detections[0].scores > HPL_THRESHOLD]
        lpl_indices = mine_low_confidence_labels(teacher, proposals, outputs, hpl.pred_boxes)
    targets = [Instances(hpl.image_size, gt_boxes=hpl.pred_boxes, gt_classes=hpl.pred_classes)]

    strong_batch = student.preprocess_image([{"image": strong_view}])
    features = student.backbone(strong_batch.tensor)
    student_proposals, rpn_losses = student.proposal_generator(strong_batch, features, targets)
    _, roi_losses = student.roi_heads(strong_batch, features, student_proposals, targets)
    losses = rpn_losses | roi_losses

    # As in the released code, both box heads run on all of the teacher's proposals, with gradients.
    student_outputs = run_box_head(student, features, proposals)
    teacher_outputs = run_box_head(teacher, teacher_features, proposals)
    if len(lpl_indices):
        losses["loss_lpld"] = compute_distillation_loss(student_outputs, teacher_outputs, lpl_indices)
    return losses, (len(hpl), len(lpl_indices))


def _set_norm_statistics(norm: FrozenBatchNorm2d, inputs: tuple[Tensor]) -> None:
    variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3))
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance + 0.1)


def _standardize_output(std: float, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """Rescale `layer` so that each output channel has mean 0 and standard deviation `std`."""
    channel_stds, channel_means = torch.std_mean(output.transpose(0, 1).flatten(1), dim=1)
    gains = std / channel_stds
    layer.weight.view(len(gains), -1).mul_(gains[:, None])
    layer.bias.sub_(channel_means).mul_(gains)
    return layer.forward(*inputs)


def _raise_background_logit(layer: nn.Linear, inputs: tuple[Tensor], logits: Tensor) -> None:
    """Set the background's bias so that CONFIDENT_PROPOSALS_PER_IMAGE proposals pass HPL_THRESHOLD."""
    foreground = logits[:, :-1].double().exp()
    # The largest exponential of the background logit at which a proposal still passes.
    limits = (foreground.amax(1) / HPL_THRESHOLD - foreground.sum(1)).clamp(min=1e-30)
    margins = limits.log() - logits[:, -1]
    layer.bias[-1] += margins.topk(CONFIDENT_PROPOSALS_PER_IMAGE * CALIBRATION_IMAGE_COUNT).values[-1]


@torch.no_grad()
def write_random_checkpoint(arguments: argparse.Namespace) -> dict:
    """Calibrates every layer in one forward pass, so that the activations neither vanish nor overflow."""
    torch.manual_seed(arguments.seed)
    detector = build_detector(arguments.classes, "cpu")
    for name, module in detector.named_modules():
        if isinstance(module, FrozenBatchNorm2d):
            module.weight.fill_(RESIDUAL_GAIN if name.endswith("conv3.norm") else 1)
            module.weight.mul_(0.8 + 0.4 * torch.rand_like(module.weight))
            module.bias.copy_(0.1 * torch.randn_like(module.bias))
            module.register_forward_pre_hook(_set_norm_statistics)
        elif std := OUTPUT_STDS.get(name.rpartition(".")[2]):
            module.register_forward_hook(partial(_standardize_output, std))
    detector.roi_heads.box_predictor.cls_score.register_forward_hook(_raise_background_logit)
    detector(list(read_inputs(arguments.images, CALIBRATION_IMAGE_COUNT)))
    torch.save({"model": detector.state_dict()}, arguments.out)
    return {"written": str(arguments.out)}


@torch.no_grad()
def time_inference(arguments: argparse.Namespace) -> dict:
    detector = build_detector(arguments.classes, arguments.device, arguments.weights)
    rows = []
    durations = []
    for inputs in read_inputs(arguments.images, arguments.limit):
        start_time = time.perf_counter()
        instances = detector([inputs])[0]["instances"].to("cpu")
        durations.append(time.perf_counter() - start_time)
        boxes = BoxMode.convert(instances.pred_boxes.tensor.double(), BoxMode.XYXY_ABS, BoxMode.XYWH_ABS)
        columns = (instances.pred_classes.tolist(), boxes.tolist(), instances.scores.tolist())
        for category_id, box, score in zip(*columns, strict=True):
            rows.append(
                {"file_name": inputs["file_name"], "category_id": category_id, "bbox": box, "score": score}
            )
    arguments.out.write_text(json.dumps(rows), encoding="utf-8")
    return {"detections": len(rows), "seconds_per_image": statistics.median(durations)}


def time_steps(arguments: argparse.Namespace) -> dict:
    """The first step warms up and is not counted."""
    teacher = build_detector(arguments.classes, arguments.device, arguments.weights)
    student = build_detector(arguments.classes, arguments.device, arguments.weights).train()
    parameters = [parameter for parameter in student.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, LEARNING_RATE, momentum=0.9, weight_decay=1e-4)
    durations = []
    label_counts = []
    for inputs in read_inputs(arguments.images, arguments.steps + 1):
        weak_view = inputs["image"]
        strong_view = 0.8 * weak_view  # the cost of a step does not depend on the augmentation
        start_time = time.perf_counter()
        with EventStorage(), torch.autocast(arguments.device, torch.bfloat16, enabled=arguments.bf16):
            losses, counts = compute_losses(student, teacher, weak_view, strong_view)
        total_loss = torch.stack(list(losses.values())).sum()
        total_loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total_loss.item()  # waits for the device
        durations.append(time.perf_counter() - start_time)
        label_counts.append(counts)
    return {
        "seconds_per_step": statistics.median(durations[1:]),
        "hpl_and_lpl_per_image": [statistics.fmean(column) for column in zip(*label_counts, strict=True)],
        "peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


def compute_voc_ap(arguments: argparse.Namespace) -> dict:
    """Writes the per-class files of `PascalVOCDetectionEvaluator`, which are 1-based and rounded."""
    lines = defaultdict(list)
    for row in json.loads(arguments.predictions.read_text(encoding="utf-8")):
        left, top, width, height = row["bbox"]
        corners = " ".join(f"{value:.1f}" for value in (left + 1, top + 1, left + width, top + height))
        lines[row["category_id"]].append(f"{Path(row['file_name']).stem} {row['score']:.3f} {corners}\n")
    annotation_pattern = str(arguments.root / "Annotations/{}.xml")
    image_list = str(arguments.root / f"ImageSets/Main/{arguments.split}.txt")
    per_class = {}
    with tempfile.TemporaryDirectory() as directory:
        detection_pattern = str(Path(directory, "{}.txt"))
        for category_id, name in enumerate(arguments.names.split(",")):
            Path(detection_pattern.format(name)).write_text("".join(lines[category_id]), encoding="utf-8")
            _, _, ap = voc_eval(
                detection_pattern,
                annotation_pattern,
                image_list,
                name,
                use_07_metric=not arguments.all_points,
            )
            per_class[name] = float(ap) * 100
    return {"ap50": statistics.fmean(per_class.values()), "per_class": per_class}


def build_parser() -> argparse.ArgumentParser:
    data_options = argparse.ArgumentParser(add_help=False)
    data_options.add_argument("--images", type=Path, required=True, help="a directory of images")
    data_options.add_argument("--classes", type=int, default=8, help="the number of classes")
    model_options = argparse.ArgumentParser(add_help=False, parents=[data_options])
    model_options.add_argument("--weights", type=Path, required=True)
    model_options.add_argument("--device", choices=["cpu", "cuda"], default="cpu")

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    subparsers = parser.add_subparsers(required=True)

    init = subparsers.add_parser("init", parents=[data_options])
    init.add_argument("--out", type=Path, required=True)
    init.add_argument("--seed", type=int, default=0)
    init.set_defaults(function=write_random_checkpoint)

    detect = subparsers.add_parser("detect", parents=[model_options])
    detect.add_argument("--out", type=Path, required=True)
    detect.add_argument("--limit", type=int, help="the maximum number of images")
    detect.set_defaults(function=time_inference)

    step = subparsers.add_parser("step", parents=[model_options])
    step.add_argument("--steps", type=int, default=3, help="needs one image more than steps")
    step.add_argument("--bf16", action="store_true", help="run under autocast")
    step.set_defaults(function=time_steps)

    voc_ap = subparsers.add_parser("voc-ap")
    voc_ap.add_argument("--root", type=Path, required=True, help="a directory in the VOC layout")
    voc_ap.add_argument("--split", default="test")
    voc_ap.add_argument("--names", required=True, help="the class names in order, separated by commas")
    voc_ap.add_argument("--predictions", type=Path, required=True)
    voc_ap.add_argument("--all-points", action="store_true", help="instead of the 11-point AP")
    voc_ap.set_defaults(function=compute_voc_ap)
    return parser


if __name__ == "__main__":
    logging.getLogger("iopath").setLevel(logging.CRITICAL)  # it logs a harmless exception on first use
    parsed_arguments = build_parser().parse_args()
    print(json.dumps(parsed_arguments.function(parsed_arguments)))
