"""The images of each step. They follow from the seed and the step alone, so a run can resume at any step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np


class RandomStream(IntEnum):
    """Independent sources of randomness."""

    ORDER = 0
    AUGMENTATION = 1
    SAMPLING = 2
    PROBE = 3


def create_rng(seed: int, stream: RandomStream, *position: int) -> np.random.Generator:
    return np.random.default_rng([seed, stream, *position])


def shuffle_for_probe(images: Sequence[Path], seed: int) -> list[Path]:
    """A fixed random order, for the passes that use only some of the images."""
    return [images[index] for index in create_rng(seed, RandomStream.PROBE).permutation(len(images))]


class SampleIndex(NamedTuple):
    epoch: int
    image: int


@dataclass(frozen=True)
class ResumableBatchSampler:
    """A step is one optimizer step. At least one of `epochs` and `max_steps` is set."""

    image_count: int
    batch_size: int  # per rank
    world_size: int
    seed: int
    epochs: int | None = None
    max_steps: int | None = None
    max_batches_per_epoch: int | None = None
    accumulated_batches: int = 1  # per step

    @property
    def images_per_step(self) -> int:
        return self.batch_size * self.accumulated_batches * self.world_size

    @property
    def steps_per_epoch(self) -> int:
        batch_count = math.ceil(self.image_count / (self.batch_size * self.world_size))
        return math.ceil(
            min(batch_count, self.max_batches_per_epoch or batch_count) / self.accumulated_batches
        )

    @property
    def step_count(self) -> int:
        return min(filter(None, (self.max_steps, self.epochs and self.epochs * self.steps_per_epoch)))

    def iterate_steps(self, start_step: int, rank: int) -> Iterator[list[SampleIndex]]:
        """One rank's images for each step from `start_step` on."""
        for step in range(start_step, self.step_count):
            epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
            if step == start_step or step_in_epoch == 0:
                order = create_rng(self.seed, RandomStream.ORDER, epoch).permutation(self.image_count)
            start = step_in_epoch * self.images_per_step
            images = order[start : start + self.images_per_step][rank :: self.world_size].tolist()
            if not images:  # in an epoch's last step; every rank must take part in the gradient reduction
                images = [int(order[rank % self.image_count])]
            yield [SampleIndex(epoch, image) for image in images]
