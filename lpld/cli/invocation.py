"""A command line as Hydra's overrides and flags, with the defaults that depend on other settings."""

from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from lpld.cli.overrides import convert_override, get_override_key, is_hydra_key, is_override, quote_text
from lpld.config.method import Lpl, get_default_method
from lpld.utils.errors import LpldError
from lpld.utils.files import get_config_directory

DATASET_PATH_KEYS = ("source", "target", "source_labels", "target_labels")


@dataclass
class Invocation:
    config_name: str
    config_directory: Path | None  # the user's, from --config-dir
    flags: list[str]
    is_sweep: bool
    overrides: list[str] = field(default_factory=list)
    sweeper_params: list[str] = field(default_factory=list)  # hydra.sweeper.params, as overrides

    @property
    def is_informational(self) -> bool:
        return not {"-h", "--help", "--hydra-help", "-c", "--cfg", "-i", "--info"}.isdisjoint(self.flags)

    def compose_config(self, overrides: Sequence[str], with_hydra: bool = False) -> DictConfig:
        if self.config_directory:
            overrides = [*overrides, f"hydra.searchpath=[{quote_text(f'file://{self.config_directory}')}]"]
        try:
            with initialize_config_dir(str(get_config_directory()), version_base="1.3"):
                return compose(self.config_name, list(overrides), return_hydra_config=with_hydra)
        except (HydraException, OmegaConfBaseException) as error:
            raise LpldError(str(error)) from None

    def expand_jobs(self) -> list[list[str]]:
        """Each job's overrides, in the order in which Hydra's sweeper runs them."""
        choices: dict[str, list[str]] = {}
        try:
            for override in OverridesParser.create().parse_overrides([*self.sweeper_params, *self.overrides]):
                key = override.get_key_element()
                if override.is_sweep_override():
                    choices[key] = [f"{key}={value}" for value in override.sweep_string_iterator()]
                else:
                    choices[key] = [str(override.input_line)]
        except HydraException as error:
            raise LpldError(str(error)) from None
        return [list(job) for job in product(*choices.values())]


def parse_invocation(command: str, arguments: Sequence[str]) -> Invocation:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=lambda path: Path(path).expanduser().absolute())
    parser.add_argument("--config-name", "-cn", default=command)
    options, arguments = parser.parse_known_args(arguments)
    if options.config_dir and not options.config_dir.is_dir():
        raise LpldError(f"--config-dir {options.config_dir}: is not a directory. Check the path.")
    flags = [argument for argument in arguments if not is_override(argument)]
    is_sweep = not {"-m", "--multirun", "hydra.mode=MULTIRUN"}.isdisjoint(arguments)
    invocation = Invocation(options.config_name, options.config_dir, flags, is_sweep)
    roots = filter(None, [get_config_directory(), options.config_dir])
    groups = {path.name for root in roots for path in root.iterdir() if path.is_dir()}
    typed = list(filter(is_override, arguments))
    invocation.overrides = [convert_override(override, groups, is_sweep) for override in typed]

    # A config file can start a sweep or choose options, so the defaults follow from a first composition.
    preview = invocation.compose_config(invocation.expand_jobs()[0], with_hydra=True)
    if preview.hydra.mode is not None and preview.hydra.mode.name == "MULTIRUN":
        invocation.is_sweep = True
    if invocation.is_sweep:
        params = preview.hydra.sweeper.get("params") or {}
        invocation.sweeper_params = [f"{key}={value}" for key, value in params.items()]
        # The command line replaces an entry of hydra.sweeper.params only if the prefix is the same.
        spellings = {f"++{get_override_key(key)}": key for key in params}
        converted = (convert_override(override, groups, is_sweep=True).partition("=") for override in typed)
        invocation.overrides = [f"{spellings.get(key, key)}={value}" for key, _, value in converted]
    if not preview.get("resume"):
        invocation.overrides += _infer_group_options(invocation, preview)
    return invocation


def _infer_group_options(invocation: Invocation, preview: Any) -> list[str]:
    """`dataset=custom` if a dataset path is given for the demo, and the dataset's default `method=`."""
    jobs = invocation.expand_jobs()
    keys = {key for key in map(get_override_key, jobs[0]) if not is_hydra_key(key)}
    choices = preview.hydra.runtime.choices
    inferred = []
    has_path = any(preview.get("dataset", {}).get(key) for key in DATASET_PATH_KEYS)
    if choices.get("dataset") == "demo" and has_path and "dataset" not in keys:
        inferred.append("dataset=custom")
    if "method" not in choices or "method" in keys:
        return inferred

    # Only these two groups can change the default method within a sweep.
    variants = {
        tuple(item for item in job if get_override_key(item) in ("dataset", "experiment")): job
        for job in jobs
    }
    methods = set()
    for job in variants.values():
        config = preview if job is jobs[0] else invocation.compose_config(job, with_hydra=True)
        sets_lpl = any(key.partition(".")[0] == "lpl" for key in keys) or config.lpl != Lpl().model_dump()
        default = get_default_method("custom" if inferred else config.dataset.name, sets_lpl)
        methods.add(None if config.hydra.runtime.choices["method"] else default)
    if len(methods) > 1:
        raise LpldError("The jobs of this sweep have different default methods. Choose one with method=.")
    return inferred + [f"method={method}" for method in methods if method]
