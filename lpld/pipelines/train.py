"""`lpld train`."""

from functools import partial
from typing import TYPE_CHECKING

from lpld.config.training import TrainConfig
from lpld.evaluation.results import RESULTS_FILE, Results, read_results
from lpld.pipelines.run_directory import check_run_directory
from lpld.utils.console import print_message
from lpld.utils.errors import Interrupted

if TYPE_CHECKING:
    from lpld.models.model_file import Model


def run_train(config: TrainConfig, model: "Model | None" = None) -> Results:
    """Adapt or train, on as many ranks as `config.trainer` asks for. `model` replaces `config.weights`."""
    if config.resume and (config.out / RESULTS_FILE).exists():
        print_message(f"{config.out} is finished already.")
        return read_results(config.out)
    check_run_directory(config)
    # PyTorch and Lightning take seconds to import.
    from lpld.engine.launch import launch
    from lpld.pipelines.adapt import run_adaptation
    from lpld.pipelines.supervised import run_supervised_training

    if config.trainer.fast_dev_run:
        guard = config.guard.model_copy(update={"enabled": False})
        config = config.model_copy(
            update={"guard": guard, "logger": config.logger.model_copy(update={"wandb": False})}
        )
    try:
        return launch(
            run_supervised_training if config.is_supervised else partial(run_adaptation, model=model), config
        )
    except Interrupted as error:
        raise Interrupted(f"{error} Continue with resume={config.out}", error.signal) from None
