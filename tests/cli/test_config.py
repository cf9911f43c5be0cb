import subprocess
import sys

import pytest

from lpld.cli.commands import COMMANDS
from lpld.cli.invocation import parse_invocation
from lpld.cli.job_config import build_job_config
from lpld.cli.main import load_environment
from lpld.config.method import Method
from lpld.config.training import TrainConfig
from lpld.utils.errors import LpldError
from lpld.utils.files import get_config_directory
from tests.helpers import ROOT

OPTION_FILES = sorted(get_config_directory().glob("*/*.yaml"))


def compose_job(*arguments, command="train"):
    invocation = parse_invocation(command, arguments)
    composed = invocation.compose_config(invocation.overrides)
    return build_job_config(COMMANDS[command].config_class, composed, invocation.overrides)


@pytest.mark.parametrize("path", OPTION_FILES, ids=lambda path: f"{path.parent.name}={path.stem}")
def test_every_option_composes(path):
    group = path.parent.name
    config = compose_job(f"{group}={path.stem}")
    assert f"{group}={path.stem}" in config.overrides
    if group in ("dataset", "model", "method"):
        assert getattr(config, group).name == path.stem


def test_config_files_and_python_api_have_equal_defaults():
    actual = compose_job("dataset=custom", "method=lpld")
    expected = TrainConfig(out=actual.out, dataset=actual.dataset, model=actual.model)
    assert actual.model_dump() == expected.model_dump()
    for name in ("irg", "lpld_plus"):
        sections = {"irg", "soft_labels", "alignment", "prototype"}
        method = compose_job(f"method={name}").method
        assert method.model_dump(include=sections) == Method(name=name).model_dump(include=sections)


def test_benchmark_defaults_match_paper():
    config = compose_job("dataset=voc2clipart")
    model, recipe = config.model, config.model.adaptation
    assert config.lpl.model_dump() == {"tau_iou": 0.4, "tau_bg": 0.99, "tau_lc": 0.9}
    assert (recipe.hpl_threshold, config.ema.keep, config.method.append_hpl) == (0.7, 0.75, False)
    assert (recipe.lr, recipe.momentum, recipe.weight_decay, recipe.clip) == (0.001, 0.9, 0.0001, None)
    assert (model.name, model.pixels.short_side, model.head.samples) == ("r50", 600, 512)
    assert (recipe.batch_size, recipe.epochs) == (1, 10)
    assert compose_job().model.name == "demo"
    assert compose_job("model=r18").model.name == "r18"


@pytest.mark.parametrize(
    ("arguments", "dataset", "method"),
    [
        ([], "demo", "lpld"),
        (["dataset=voc2clipart"], "voc2clipart", "lpld"),
        (["dataset=custom"], "custom", "lpld_plus"),
        (["dataset.target=images"], "custom", "lpld_plus"),
        (["dataset=custom", "lpl=loose"], "custom", "lpld"),
        (["dataset=custom", "lpl.tau_lc=0.9"], "custom", "lpld"),
        (["dataset=custom", "method=irg"], "custom", "irg"),
    ],
)
def test_default_dataset_and_method(arguments, dataset, method):
    config = compose_job(*arguments)
    assert (config.dataset.name, config.method.name) == (dataset, method)


@pytest.mark.parametrize("command", ["evaluate", "check", "thresholds"])
def test_dataset_path_selects_custom_dataset_in_every_command(command):
    weights = [] if command == "check" else ["weights=a"]
    assert compose_job("dataset.target=images", *weights, command=command).dataset.name == "custom"


def test_sweep_with_differing_default_methods_is_refused():
    with pytest.raises(LpldError, match="different default methods"):
        parse_invocation("train", ["-m", "dataset=demo,custom"])


@pytest.mark.parametrize("override", ["+experiment=night", "experiment=night"])
def test_experiment_from_config_directory(override, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/night.yaml").write_text(
        "# @package _global_\n"
        "defaults:\n  - override /dataset: custom\n  - override /method: mean_teacher\n"
        "seed: 7\n"
    )
    config = compose_job("--config-dir", str(tmp_path), override)
    assert (config.dataset.name, config.method.name, config.seed) == ("custom", "mean_teacher", 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lpl.tau_l=0.3", "Did you mean lpl.tau_lc"),
        ("+trainer.max_epoch=3", "Did you mean trainer.max_epochs"),
        ("optimizer.lrr=3", "Did you mean optimizer.lr"),
        ("augmentation.jiter=0.1", "Did you mean augmentation.jitter"),
        ("trainer.overfit_batches=2", "no such key"),
        ("lpl.tau_lc=1.5", "lpl.tau_lc=1.5: .* less than or equal to 1"),
        ("augmentation.jitter=3", "less than or equal to 1"),
        ("optimizer.lr=nan", "optimizer.lr"),
        ("data.batch_size=0", "data.batch_size=0"),
        ("precision=int8", "'bf16'"),
        ("method.terms.magic=1", "no term magic"),
        ("model.head.kind=res5", "res5 needs"),
        ("classes=coco", "describe a weights= file"),
        ("weights=a.pth model.head.samples=3", "model.head.samples: has no effect"),
        ("method=lpld_plus lpl.tau_lc=0.9", "lpl.tau_lc: has no effect with method=lpld_plus"),
        ("method=mean_teacher lpl=loose", "lpl: has no effect"),
        ("method.irg.temperature=0.1", "method.irg.temperature: has no effect"),
        ("method=source ema.keep=0.5", "ema.keep: has no effect"),
        ("ema.every_n_steps=5 ema.updates_per_epoch=2", "ema.updates_per_epoch: has no effect"),
    ],
)
def test_invalid_settings_are_refused(arguments, message):
    with pytest.raises(LpldError, match=message):
        compose_job(*arguments.split())


@pytest.mark.parametrize(
    "name",
    [
        *("/a/données", "export (1)", "~/a", "epoch=3-step=40.ckpt", "2024_01", "a[1]"),
        *("it's", "a,b", "${x}", "C:\\a\\", "1e3", "true"),
    ],
)
def test_paths_are_taken_as_typed(name):
    assert compose_job(f"weights={name}").weights == name


def test_lists_and_mappings_are_taken_as_typed():
    config = compose_job(
        "weights=a",
        "classes=[traffic light, vélo,007,'a,b']",
        "dataset=custom",
        "dataset.class_map={piéton:person, 'a b': 1}",
    )
    assert config.classes == ("traffic light", "vélo", "007", "a,b")
    assert config.dataset.class_map == {"piéton": "person", "a b": "1"}


@pytest.mark.parametrize(
    "text",
    [
        "LPLD_DATA=/données 1\n",
        "\ufeffLPLD_DATA=/données 1\r\nWANDB_API_KEY=\r\n",
        "\n\n# a\nlpld_data = '/données 1'",
    ],
)
def test_env_file_variants(text, tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", environment := {})
    (tmp_path / ".env").write_bytes(text.encode())
    load_environment(tmp_path / ".env")
    assert environment["LPLD_DATA"] == "/données 1"
    assert "WANDB_API_KEY" not in environment
    assert compose_job().data_root.name == "données 1"


def test_utf16_env_file_is_refused(tmp_path):
    (tmp_path / ".env").write_text("LPLD_DATA=/a", encoding="utf-16")
    with pytest.raises(LpldError, match=r"\.env.*UTF-8"):
        load_environment(tmp_path / ".env")


@pytest.mark.parametrize("arguments", [["--help"], ["lpl.tau=1"], ["-m", "lpl.tau_lc=0.5,7"]])
def test_help_and_refusals_import_no_torch_and_write_nothing(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", *arguments]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == (arguments != ["--help"])
    assert "lpld.utils.errors" in process.stderr
    assert " torch\n" not in process.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(run_cli, command, capsys):
    assert run_cli(command, "--help") == 0
    assert f"lpld {command}" in capsys.readouterr().out
