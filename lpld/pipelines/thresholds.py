"""`lpld thresholds`: the mining funnel for a grid of thresholds, from one inference pass."""

from itertools import product

from lpld.analysis.candidates import CandidateAnalysis
from lpld.analysis.schema import ANALYSES_DIRECTORY, MiningFunnel
from lpld.config.base import resolve_auto
from lpld.config.commands import ThresholdGrid, ThresholdsConfig
from lpld.config.method import Lpl
from lpld.data.classes import match_classes
from lpld.data.datasets import open_target
from lpld.data.sample import Split
from lpld.evaluation.inference import run_inference, select_evenly_spaced
from lpld.models.loading import load_model
from lpld.pipelines.common import load_detector, resolve_hardware
from lpld.pipelines.protocol import print_split_summary
from lpld.report.page import REPORT_FILE, Page
from lpld.report.thresholds_page import build_grid_table, build_thresholds_page
from lpld.utils.console import console, format_count, print_message
from lpld.utils.files import create_output_directory


def run_thresholds(config: ThresholdsConfig) -> Page:
    """Uses the target's training split, so that no test label influences the choice of thresholds."""
    hardware = resolve_hardware(config)
    target = open_target(config.dataset, config.data_root)
    images = select_evenly_spaced(target.train_subset.images, config.max_images)
    split = print_split_summary(target.read_train_sample(images))
    model = load_model(config.weights, config.weights_config, config.classes, config.weights_key)
    detector = load_detector(config, hardware, images, model)
    hpl_threshold = resolve_auto(config.hpl.threshold, model.adaptation.hpl_threshold)
    if split.labelled:
        match_classes(split.classes, detector.classes)  # raises if no class name is shared
    create_output_directory(config.out, [REPORT_FILE, ANALYSES_DIRECTORY])
    with detector.use_speed(config.speed):
        result = run_inference(detector, split.samples, "Mining", hardware.workers, range(len(split.samples)))

    candidates = CandidateAnalysis(
        split, result, detector.classes, hpl_threshold, model.adaptation.hpl_nms_iou
    )
    grid = {lpl: candidates.compute_funnel(lpl) for lpl in _expand_grid(config.grid)}
    funnel = candidates.compute_funnel(config.lpl)
    page = build_thresholds_page(grid, config.lpl, funnel, _format_summary(split, funnel, hpl_threshold))
    page.write(config.out)
    console.print(build_grid_table(grid).to_rich())
    print_message(f"Boxes are per image. {page.summary}")
    print_message(f"Report: {config.out / REPORT_FILE}")
    return page


def _expand_grid(grid: ThresholdGrid) -> list[Lpl]:
    combinations = product(sorted(grid.tau_iou), sorted(grid.tau_bg), sorted(grid.tau_lc))
    return [Lpl(tau_iou=tau_iou, tau_bg=tau_bg, tau_lc=tau_lc) for tau_iou, tau_bg, tau_lc in combinations]


def _format_summary(split: Split, funnel: MiningFunnel, hpl_threshold: float) -> str:
    summary = (
        f"On {format_count(funnel.images, 'image')} of the {split.name}, the model yields "
        f"{funnel.hpl / funnel.images:.2f} HPL per image at hpl.threshold={hpl_threshold}."
    )
    if not funnel.hpl:
        summary += " An image without HPL has no LPL: lower hpl.threshold."
    if labelled_count := sum(sample.labels is not None for sample in split.samples):
        images = format_count(labelled_count, "labelled image")
        summary += f" Agreement and recovery use the {images}; adaptation does not read their labels."
    return summary
