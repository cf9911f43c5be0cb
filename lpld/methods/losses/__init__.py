"""A method is a list of weighted distillation losses on one mean teacher."""

from lpld.config.method import Lpl, Method
from lpld.methods.losses.base import DistillationLoss, compute_kl_divergence
from lpld.methods.losses.irg import InstanceRelationGraphLoss
from lpld.methods.losses.lpl import LplDistillationLoss
from lpld.methods.losses.soft_labels import SoftLabelLoss
from lpld.models.base import Detector
from lpld.utils.errors import LpldError
from lpld.utils.instantiate import instantiate_target

__all__ = ["DistillationLoss", "build_losses", "compute_kl_divergence"]


def build_losses(method: Method, thresholds: Lpl, detector: Detector) -> dict[str, DistillationLoss]:
    """The losses of `method.terms` whose weight is not zero, by name."""
    builders = {
        "distillation": lambda: LplDistillationLoss(thresholds),
        "irg": lambda: InstanceRelationGraphLoss(method.irg),
        "soft_labels": lambda: SoftLabelLoss(method.soft_labels),
    }
    losses = {}
    for name in (name for name, weight in method.terms.items() if weight > 0):
        if config := method.losses.get(name):
            loss = instantiate_target(f"method.losses.{name}", config.target, config.arguments)
        else:
            loss = builders[name]()
        if not isinstance(loss, DistillationLoss):
            raise LpldError(
                f"method.losses.{name}: must be a subclass of lpld.methods.losses.DistillationLoss."
            )
        loss.setup(detector)
        losses[name] = loss
    return losses
