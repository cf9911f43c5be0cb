import math

import pytest
import torch

from lpld.config.method import IrgConfig
from lpld.methods.losses import compute_kl_divergence
from lpld.methods.losses.irg import InstanceRelationGraphLoss
from lpld.models.model_file import read_model
from tests.helpers import STORED_MODEL, read_metric, read_weights


def test_kl_divergence_value_and_constant_target():
    logits = torch.zeros(2, 2, requires_grad=True)
    target = torch.tensor([[0.8, 0.2], [0.5, 0.5]]).log().requires_grad_()
    loss = compute_kl_divergence(logits, target)
    loss.backward()
    assert loss.item() == pytest.approx((0.8 * math.log(1.6) + 0.2 * math.log(0.4)) / 2)
    assert target.grad is None


def test_contrastive_loss_matches_definition():
    torch.manual_seed(0)
    loss = InstanceRelationGraphLoss(IrgConfig())
    loss.setup(read_model(STORED_MODEL).detector)
    embeddings = torch.randn(6, loss.query.in_features)
    relations = loss.compute_relations(embeddings)
    queries, keys = (projection(embeddings) for projection in loss.projections)
    row_losses = []
    for j, row in enumerate(relations):
        log_probabilities = (torch.cosine_similarity(queries[j, None], keys) / 0.07).log_softmax(0)
        positives = [k for k in range(6) if k == j or (row[k] - row.min()) / (row.max() - row.min()) > 0.5]
        row_losses.append(-log_probabilities[positives].mean().item())
    assert loss.compute_contrastive_loss(embeddings, relations).item() == pytest.approx(
        sum(row_losses) / 6, rel=1e-5
    )


def test_graph_is_trained_and_checkpointed_but_not_delivered(run_cli, short_run_arguments, tmp_path):
    arguments = ["method=irg", "trainer.max_steps=2", "checkpoint.every_n_steps=1", f"out={tmp_path}"]
    assert run_cli("train", *short_run_arguments, *arguments) == 0
    first, second = (torch.load(path)["module"] for path in sorted(tmp_path.glob("checkpoints/*")))
    name = "loss_modules.irg.projections.0.0.weight"
    assert not first[name].equal(second[name])
    assert read_weights(tmp_path).keys() == read_weights(STORED_MODEL).keys()
    assert read_metric(tmp_path, "loss/irg_contrast")[0][1] > 0
