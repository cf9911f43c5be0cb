"""Images per second of `Detector.predict` for models of any family, without and with the fast paths.

    python benchmarks/throughput.py --images DIR [--device cuda] WEIGHTS...

The batch size is 1. Loading and resizing are excluded. Use an otherwise idle machine.
"""

import argparse
import statistics
import time
from dataclasses import replace
from pathlib import Path

from measuring import print_header, print_row
from torch import Tensor

from lpld.data.images import find_images, load_image
from lpld.engine.hardware import select_hardware
from lpld.models.base import Detector
from lpld.models.loading import load_model

WARMUP_ROUNDS = 2


def measure_throughput(detector: Detector, images: list[Tensor]) -> float:
    start_time = time.perf_counter()
    for image in images:
        detector.predict([image])[0].detections.scores.cpu()  # waits for the device
    return len(images) / (time.perf_counter() - start_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", nargs="+", help="values of weights=")
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    hardware = replace(select_hardware(options.device), gpu_shortcuts=True)
    detectors = [load_model(weights).detector for weights in options.weights]
    print(hardware)
    print_header("Model", "Reference", "Optimized", "Ratio")
    for detector in detectors:
        images = [detector.resize(load_image(path)) for path in find_images(options.images)]
        optimized = hardware.prepare_detector(detector).requires_grad_(False)
        reference = detector.clone().to(hardware.device).requires_grad_(False)
        reference.compute_dtype = optimized.compute_dtype
        rounds = [
            (measure_throughput(reference, images), measure_throughput(optimized, images))
            for _ in range(WARMUP_ROUNDS + options.rounds)
        ]
        rates = [statistics.median(column) for column in zip(*rounds[WARMUP_ROUNDS:], strict=True)]
        print_row(detector.name, *(f"{rate:.3g} images/s" for rate in rates), f"{rates[1] / rates[0]:.2f}×")


if __name__ == "__main__":
    main()
