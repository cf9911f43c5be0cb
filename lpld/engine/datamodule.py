"""The LightningDataModule of a run."""

from collections.abc import Callable

from lightning.pytorch import LightningDataModule

from lpld.data.loader import BatchLoader
from lpld.data.sampler import ResumableBatchSampler, SampleIndex
from lpld.data.views import LabelledView, ViewPair


class DetectionDataModule(LightningDataModule):
    """Serves paired weak and strong views for adaptation, or labelled views for supervised training.

    All epochs form one pass of the loader, so workers prefetch across epochs and a run resumes at any step.
    """

    def __init__(
        self,
        dataset: Callable[[SampleIndex], ViewPair | LabelledView],
        sampler: ResumableBatchSampler,
        start_step: int,
        workers: int,
    ) -> None:
        super().__init__()
        self.dataset = dataset
        self.sampler = sampler
        self.start_step = start_step
        self.workers = workers

    def train_dataloader(self) -> BatchLoader[SampleIndex, ViewPair | LabelledView]:
        assert self.trainer is not None
        indices = self.sampler.iterate_steps(self.start_step, self.trainer.global_rank)
        step_count = self.sampler.step_count - self.start_step
        pin_memory = self.trainer.strategy.root_device.type == "cuda"
        return BatchLoader(self.dataset, indices, step_count, self.workers, pin_memory)
