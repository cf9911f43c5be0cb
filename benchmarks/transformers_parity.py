"""Compare lpld's detections with those of transformers' own processor and model, in fp32 on the CPU.

    python benchmarks/transformers_parity.py facebook/detr-resnet-50 IMAGE_DIRECTORY

The checkpoint is a Hub repository or a directory, such as an export. Exits with 1 below 99% matched.
"""

import argparse
import sys
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from lpld.box_ops import clip_boxes, rescale_boxes
from lpld.models.loading import load_model
from lpld.structures import Detections, get_image_size

MIN_SCORE = 0.05
BOX_TOLERANCE, SCORE_TOLERANCE = 0.5, 1e-3
MIN_MATCHED_FRACTION = 0.99


def compute_errors(expected: Detections, actual: Detections) -> Tensor:
    """(R, 2): box and score error of each expected detection against the nearest one of its class."""
    if not len(actual):
        return torch.full((len(expected), 2), torch.inf)
    distances = torch.cdist(expected.boxes, actual.boxes, p=torch.inf)
    box_errors, nearest = distances.where(expected.classes[:, None] == actual.classes, torch.inf).min(1)
    return torch.stack([box_errors, (expected.scores - actual.scores[nearest]).abs()], 1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--max-images", type=int)
    arguments = parser.parse_args()

    checkpoint = arguments.checkpoint
    processor = AutoImageProcessor.from_pretrained(checkpoint)
    library_model = AutoModelForObjectDetection.from_pretrained(checkpoint)
    detector = load_model(checkpoint if Path(checkpoint).exists() else f"hf://{checkpoint}").detector
    paths = sorted(arguments.image_directory.glob("*.jpg"))[: arguments.max_images]
    errors, actual_count = [], 0
    for path in paths:
        image = Image.open(path).convert("RGB")
        size = (image.height, image.width)
        output = library_model(**processor(images=image, return_tensors="pt"))
        result = processor.post_process_object_detection(output, MIN_SCORE, [size])[0]
        expected = Detections(clip_boxes(result["boxes"], size), result["scores"], result["labels"])

        resized = detector.resize(image)
        detections = detector.predict([resized], MIN_SCORE)[0].detections
        boxes = rescale_boxes(detections.boxes, get_image_size(resized), size)
        errors.append(compute_errors(expected, Detections(boxes, detections.scores, detections.classes)))
        actual_count += len(detections)

    box_errors, score_errors = torch.cat(errors).unbind(1)
    matched_count = int(((box_errors <= BOX_TOLERANCE) & (score_errors <= SCORE_TOLERANCE)).sum())
    print(f"{len(paths)} images: {len(box_errors)} detections in transformers, {actual_count} in lpld")
    print(f"{matched_count} matched; largest errors: {box_errors.max():.1e} px, {score_errors.max():.1e}")
    sys.exit(int(matched_count < MIN_MATCHED_FRACTION * max(len(box_errors), actual_count)))


if __name__ == "__main__":
    main()
