"""Fast paths for NVIDIA GPUs. `kernels` is imported lazily, since not every PyTorch build includes Triton."""

from functools import cache

import torch

from lpld.utils.console import print_message


@cache
def are_kernels_available(device: torch.device) -> bool:
    try:
        from lpld.models.optimizations.cuda.kernels import compute_greedy_nms

        boxes = torch.zeros(1, 4, device=device)
        compute_greedy_nms(boxes, boxes[:, 0], boxes.long().sum(), 0.5, 1)
    except Exception as error:  # Triton is missing, finds no C compiler, or does not support the GPU
        print_message(
            f"Triton does not work here ({error}), so gpu_shortcuts is off. It needs Linux and a C compiler."
        )
        return False
    return True
