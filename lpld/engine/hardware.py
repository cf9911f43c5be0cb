"""The device and precision of a job."""

import ctypes
import os
import platform
from dataclasses import dataclass

import torch

from lpld.config.base import Auto, resolve_auto
from lpld.config.commands import Accelerator, Precision
from lpld.models.base import Detector
from lpld.models.optimizations import apply_optimizations
from lpld.utils import distributed
from lpld.utils.errors import LpldError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
M_MMAP_MAX = -4


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    workers: int  # loader processes
    compile: bool = False
    gpu_shortcuts: bool = False

    def prepare_detector(self, detector: Detector, save_memory: bool = False) -> Detector:
        """Move and optimize `detector` in place."""
        detector.compute_dtype = DTYPES[self.precision]
        detector.to(self.device)
        apply_optimizations(
            detector, gpu_shortcuts=self.gpu_shortcuts, compile=self.compile, save_memory=save_memory
        )
        return detector

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name(self.device)}, {self.precision}"
        return f"CPU, {torch.get_num_threads()} thread(s), {self.precision}"


def select_hardware(
    accelerator: Accelerator = "auto", precision: Precision = "auto", workers: int | Auto = "auto"
) -> Hardware:
    if accelerator in ("gpu", "cuda") and not torch.cuda.is_available():
        raise LpldError(
            f"trainer.accelerator={accelerator}, but PyTorch sees no CUDA device. Use auto or cpu."
        )
    if accelerator != "cpu" and torch.cuda.is_available():
        if distributed.get_local_rank() >= torch.cuda.device_count():
            raise LpldError(
                f"There are only {torch.cuda.device_count()} CUDA device(s). Lower trainer.devices."
            )
        device = torch.device("cuda", distributed.get_local_rank())
        torch.cuda.set_device(device)
        default_precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        default_workers = min(12, (os.cpu_count() or 1) // distributed.get_local_world_size() - 1)
        if precision == "fp32":
            torch.backends.cudnn.allow_tf32 = False
    else:
        device = torch.device("cpu")
        default_precision = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
        default_workers = min(4, torch.get_num_threads() // 4)
        _disable_heap_trimming()
    chosen_precision = default_precision if precision == "auto" else precision
    return Hardware(device, chosen_precision, resolve_auto(workers, max(0, default_workers)))


def _disable_heap_trimming() -> None:
    """glibc returns each large tensor to the kernel, so that the next one incurs its page faults again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
