"""Fast paths for a detector of any family.

`apply_optimizations` changes the classes of a detector's modules in place. Parameters and state dict keys are
unchanged, and so are results, up to rounding.
"""

import torch
from torch import nn

from lpld.models.base import Detector
from lpld.models.faster_rcnn.heads import Res5Head
from lpld.models.faster_rcnn.layers import Conv2d, FullyConnected
from lpld.models.faster_rcnn.model import FasterRcnn
from lpld.models.faster_rcnn.nms import NonMaxSuppression
from lpld.models.faster_rcnn.pooling import RoiPooler
from lpld.models.faster_rcnn.rpn import RegionProposalNetwork
from lpld.models.optimizations.base import OptimizedModule
from lpld.models.optimizations.convolution import CachedFullyConnected, FoldedConv2d
from lpld.models.optimizations.cpu.convolution import CpuConv2d, SelectiveCpuConv2d
from lpld.models.optimizations.cpu.faster_rcnn import (
    ChunkedFasterRcnn,
    EarlyStoppingNms,
    ProjectedRes5Head,
    SparseGradientRpn,
)
from lpld.models.optimizations.cpu.roi_align import SparseRoiPooler
from lpld.models.optimizations.cuda import are_kernels_available
from lpld.models.optimizations.cuda.convolution import FusedConv2d
from lpld.models.optimizations.cuda.faster_rcnn import FixedSizeNms, GraphedFasterRcnn
from lpld.models.optimizations.cuda.roi_align import DenseRoiPooler
from lpld.models.optimizations.norm_folding import fold_norms
from lpld.models.optimizations.roi_heads import StridedRes5Head, StridedRoiPooler
from lpld.models.optimizations.weight_cache import CachingModule

# Above this size, a forward pass takes much longer than folding and transforming the weights again.
LARGE_MODEL_BYTES = 64 * 2**20

# Each table maps the exact class of a reference module to its replacement.
Replacements = dict[type[nn.Module], type[OptimizedModule]]
COMMON_REPLACEMENTS: Replacements = {
    nn.Conv2d: FoldedConv2d,
    Conv2d: FoldedConv2d,
    FullyConnected: CachedFullyConnected,
    RoiPooler: StridedRoiPooler,
    Res5Head: StridedRes5Head,
}
CPU_REPLACEMENTS: Replacements = COMMON_REPLACEMENTS | {
    nn.Conv2d: SelectiveCpuConv2d,
    Conv2d: CpuConv2d,
    RoiPooler: SparseRoiPooler,
    Res5Head: ProjectedRes5Head,
    NonMaxSuppression: EarlyStoppingNms,
    RegionProposalNetwork: SparseGradientRpn,
    FasterRcnn: ChunkedFasterRcnn,
}
CUDA_REPLACEMENTS: Replacements = COMMON_REPLACEMENTS | {
    Conv2d: FusedConv2d,
    RoiPooler: DenseRoiPooler,
    NonMaxSuppression: FixedSizeNms,
    FasterRcnn: GraphedFasterRcnn,
}


def apply_optimizations(
    detector: Detector, *, gpu_shortcuts: bool = False, compile: bool = False, save_memory: bool = False
) -> None:
    """Optimize `detector` in place for its device. Call it before building an optimizer.

    A later call, as after a move to another device, replaces the earlier optimizations.

    Args:
        gpu_shortcuts: On a CUDA device, use Faster R-CNN's Triton kernels, cuDNN fusion and CUDA graphs.
        compile: Pass Faster R-CNN's backbone, pyramid and res5 through `torch.compile`.
        save_memory: Cache no weights for a large fp32 model on the CPU. For a teacher, which shares the
            memory with a student.
    """
    device = detector.device
    if device.type == "cpu":
        replace_modules(detector, CPU_REPLACEMENTS)
    elif gpu_shortcuts and isinstance(detector, FasterRcnn) and are_kernels_available(device):
        replace_modules(detector, CUDA_REPLACEMENTS)
    else:
        replace_modules(detector, COMMON_REPLACEMENTS)

    if compile and isinstance(detector, FasterRcnn):
        _compile_stages(detector)
    is_large = sum(parameter.nbytes for parameter in detector.parameters()) > LARGE_MODEL_BYTES
    is_cpu_fp32 = device.type == "cpu" and detector.compute_dtype == torch.float32
    for module in detector.modules():
        if isinstance(module, CachingModule):
            module.weight_cache.set_enabled(not (save_memory and is_large and is_cpu_fp32))


def replace_modules(root: nn.Module, replacements: Replacements) -> None:
    """Change the class of each module in `root` as `replacements` says, and fold BatchNorm layers."""
    for module in root.modules():
        reference_class = module.reference_class if isinstance(module, OptimizedModule) else type(module)
        new_class = replacements.get(reference_class, reference_class)
        if type(module) is new_class:
            continue
        module.__class__ = new_class
        if isinstance(module, OptimizedModule):
            module.reference_class = reference_class
            module.prepare()
    fold_norms(root)


def _compile_stages(detector: FasterRcnn) -> None:
    """Compile the convolutional stages. The shapes in the other stages depend on tensor values."""
    for stage in (detector.backbone, detector.pyramid, getattr(detector.head, "res5", None)):
        if stage is not None:
            replace_modules(stage, COMMON_REPLACEMENTS)  # the compiler chooses and fuses the kernels
            stage.compile()
