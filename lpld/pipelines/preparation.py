"""The passes over the target's images before the first step. Every rank loads rank 0's result."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from lpld.config.base import resolve_auto
from lpld.data.sampler import shuffle_for_probe
from lpld.engine.callbacks.guard import CollapseGuard
from lpld.engine.mean_teacher import MeanTeacherModule
from lpld.evaluation.inference import load_resized_images
from lpld.methods.alignment import align_norm_statistics
from lpld.methods.prototypes import Prototypes
from lpld.models.norm_statistics import Moments
from lpld.utils import distributed
from lpld.utils.console import print_message, track_progress


def prepare_module(
    module: MeanTeacherModule,
    guard: CollapseGuard,
    source_moments: Moments,
    images: Sequence[Path],
    workers: int,
) -> None:
    images = shuffle_for_probe(images, module.progress.sampler.seed)
    guard.measure_baseline(module)
    if module.method.align and not source_moments:
        print_message("Alignment is skipped: these weights have no BatchNorm statistics of their source.")
    elif module.method.align:
        state = distributed.run_on_main_process(lambda: _align_teacher(module, source_moments, images))
        module.teacher.load_state_dict(state)
        module.student.load_state_dict(state)
        if not guard.has_enough_pseudo_labels:  # alignment can revive a model that detects nothing
            guard.measure_baseline(module)
    guard.check_baseline()
    if (prototypes := module.prototypes) is not None:
        state = distributed.run_on_main_process(lambda: _fit_prototypes(prototypes, module, images, workers))
        prototypes.load_state_dict(state)
    elif module.method.prototypes:
        print_message(f"Prototypes are skipped: {module.teacher.name} has no feature map for them.")


def _align_teacher(
    module: MeanTeacherModule, source_moments: Moments, images: Sequence[Path]
) -> dict[str, Tensor]:
    config = module.method.alignment
    views = [view for view, _ in load_resized_images(module.teacher, images[: config.image_count], 0)]
    max_stride = resolve_auto(config.max_stride, module.recipe.alignment_max_stride)
    result = align_norm_statistics(
        module.teacher, source_moments, views, max_stride, config.min_confidence_ratio
    )
    print_message(
        f"Alignment changes the confident detections per image from {result.confidence_before:.2f} "
        f"to {result.confidence_after:.2f}, so it is {'kept' if result.is_kept else 'reverted'}."
    )
    return {name: tensor.cpu() for name, tensor in module.teacher.state_dict().items()}


def _fit_prototypes(
    prototypes: Prototypes, module: MeanTeacherModule, images: Sequence[Path], workers: int
) -> dict[str, Tensor]:
    sampler = module.progress.sampler
    images = images[: min(prototypes.config.max_images, sampler.step_count * sampler.images_per_step)]
    views = track_progress(
        load_resized_images(module.teacher, images, workers), "Fitting prototypes", len(images)
    )
    fit = prototypes.fit(
        (module.teacher.predict([view])[0] for view, _ in views), module.recipe.hpl_threshold
    )
    if fit.class_count < 2:
        print_message(
            f"Prototypes are skipped: they need two classes with {prototypes.config.min_examples} HPL each."
        )
    else:
        print_message(
            f"The prototypes of {fit.class_count} classes agree with {fit.agreement:.0%} of the HPL, "
            f"so they are {'used' if fit.is_reliable else 'skipped'}."
        )
    return {name: tensor.cpu() for name, tensor in prototypes.state_dict().items()}
