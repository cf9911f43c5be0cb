import pytest
import torch

from lpld.config.method import SoftLabelConfig
from lpld.methods.losses.soft_labels import SoftLabelLoss
from lpld.structures import Candidates

BACKGROUND_RANKS = torch.randperm(300, generator=torch.Generator().manual_seed(0))


def select_rows(candidate_count):
    logits = torch.stack([torch.zeros(300), BACKGROUND_RANKS / 30], 1)
    candidates = Candidates(torch.zeros(300, 1, 4), logits, torch.zeros(300, 4), torch.zeros(300, 1))
    return SoftLabelLoss(SoftLabelConfig()).select_candidates(candidates[:candidate_count], hpl=None)


def test_selects_top_candidates_and_evenly_spaced_others():
    assert BACKGROUND_RANKS[select_rows(300)].tolist() == [*range(32), *range(32, 288, 8)]


@pytest.mark.parametrize("candidate_count", [0, 5, 40])
def test_selects_all_of_few_candidates(candidate_count):
    assert sorted(select_rows(candidate_count).tolist()) == list(range(candidate_count))
