import pytest
import torch
from torch.testing import assert_close

from lpld.data.images import find_images, load_image
from lpld.methods.alignment import align_norm_statistics
from lpld.models.model_file import read_model
from lpld.models.norm_statistics import get_stored_moments, measure_moments
from tests.helpers import STORED_MODEL, read_weights


@pytest.fixture
def detector():
    return read_model(STORED_MODEL).detector.requires_grad_(False)


@pytest.fixture
def views(detector, clear):
    return [detector.resize(load_image(path)) for path in find_images(clear)]


def extract_feature_maps(detector, views):
    return torch.stack([detector.predict([view])[0].feature_map for view in views])


def test_alignment_compensates_low_contrast(detector, views):
    gray = torch.tensor(detector.get_config()["pixels"]["mean"])[:, None, None]
    low_contrast = [gray.lerp(view.float(), 0.3) for view in views]
    expected = extract_feature_maps(detector, views)
    error_before = (extract_feature_maps(detector, low_contrast) - expected).norm()
    assert align_norm_statistics(detector, measure_moments(detector, views), low_contrast * 8, 8, 0.9).is_kept
    assert (extract_feature_maps(detector, low_contrast) - expected).norm() < error_before / 5


def test_harmful_alignment_is_reverted(detector, views):
    shifted = {
        name: moments - torch.tensor([[3.0], [0]])
        for name, moments in measure_moments(detector, views).items()
    }
    assert not align_norm_statistics(detector, shifted, views, 8, 0.9).is_kept
    assert_close(detector.state_dict(), read_weights(STORED_MODEL), rtol=0, atol=0)


def test_stored_moments_equal_measured_moments(detector, views):
    norm, inputs = detector.get_norm_layers()["backbone.stem"], []
    norm.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    detector.run_backbone(views[:1])
    norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
    norm.running_var.copy_(inputs[0].var((0, 2, 3), correction=0))
    expected = measure_moments(detector, views[:1])["backbone.stem"]
    assert_close(get_stored_moments(detector)["backbone.stem"], expected, rtol=1e-3, atol=1e-4)
