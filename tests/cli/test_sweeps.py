import pytest

from lpld.engine.loggers import get_wandb_mode
from lpld.pipelines import adapt
from tests.helpers import STORED_MODEL, have_identical_weights, read_metric, read_results, start_process


def parse_finished_rows(output):
    return [line.split() for line in output.splitlines() if "finished" in line.split()]


def test_sweep_writes_separate_runs_and_one_table(
    run_cli, short_run_arguments, finished_run, tmp_path, capsys, monkeypatch
):
    api_key = "0123456789abcdef" * 2 + "01234567"
    monkeypatch.setenv("WANDB_API_KEY", api_key)  # WANDB_MODE keeps it offline
    assert (
        run_cli("train", "-m", *short_run_arguments, "logger=wandb", "lpl.tau_lc=0.3,0.9", f"out={tmp_path}")
        == 0
    )
    output = capsys.readouterr().out

    loose_count, paper_count = (read_metric(tmp_path / job, "pseudo_labels/lpl")[-1][1] for job in "01")
    assert loose_count > paper_count
    assert have_identical_weights(tmp_path / "1", finished_run)
    rows = parse_finished_rows(output)
    assert [row[1] for row in rows] == ["lpl.tau_lc=0.3", "lpl.tau_lc=0.9"]
    assert rows[1][4] == f"{read_results(finished_run)['ap50']:.1f}"

    wandb_files = sorted(tmp_path.glob("*/wandb/offline-run-*/*.wandb"))
    assert len(wandb_files) == len({path.name for path in wandb_files}) == 2
    for expected in (tmp_path.name, "lpld lpl.tau_lc=0.3", "pseudo_labels/lpl"):  # group, name and a metric
        assert expected.encode() in wandb_files[0].read_bytes()
    assert api_key not in output
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and api_key.encode() in path.read_bytes()
    ]


def test_sweeper_params_are_validated_and_listed(run_cli, short_run_arguments, tmp_path, capsys):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/grid.yaml").write_text(
        "# @package _global_\n"
        "hydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n      seed: 0,1\n      lpl.tau_lc: 0.5,7\n"
    )
    arguments = [
        f"--config-dir={tmp_path / 'conf'}",
        "+experiment=grid",
        *short_run_arguments,
        "trainer.max_steps=1",
    ]
    assert run_cli("train", *arguments, f"out={tmp_path / 'out'}") == 1
    assert "lpl.tau_lc=7" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()

    assert run_cli("train", *arguments, "lpl.tau_lc=0.5", f"out={tmp_path / 'out'}") == 0
    assert [row[1] for row in parse_finished_rows(capsys.readouterr().out)] == ["seed=0", "seed=1"]
    assert sorted(path.parent.name for path in tmp_path.glob("out/*/results.json")) == ["0", "1"]


@pytest.mark.parametrize("crashes", [False, True])
def test_failed_job_does_not_stop_sweep(run_cli, short_run_arguments, tmp_path, capsys, monkeypatch, crashes):
    load_model = adapt.load_configured_model

    def crash_on_missing_weights(config, model):
        if "missing" in config.weights:
            raise ZeroDivisionError
        return load_model(config, model)

    if crashes:
        monkeypatch.setattr(adapt, "load_configured_model", crash_on_missing_weights)
    weights = f"weights={tmp_path / 'missing (1).pth'},{STORED_MODEL}"
    assert (
        run_cli(
            "train", "-m", *short_run_arguments, "trainer.max_steps=1", weights, f"out={tmp_path / 'out'}"
        )
        == 1
    )
    assert " failed " in capsys.readouterr().out
    assert read_results(tmp_path / "out/1")["status"] == "finished"


def test_repeated_sweep_keeps_finished_jobs(run_cli, short_run_arguments, tmp_path, capsys):
    arguments = ["-m", *short_run_arguments, "trainer.max_steps=1", f"out={tmp_path}"]
    assert run_cli("train", *arguments, "seed=0") == 0
    assert run_cli("train", *arguments, "seed=0,1") == 0
    assert capsys.readouterr().out.count("is finished already") == 1
    assert run_cli("train", *arguments, "seed=2,1") == 1
    assert "holds a finished run" in capsys.readouterr().err


@pytest.mark.parametrize(
    "launcher",
    [
        ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "seed=0,1"],
        ["hydra/launcher=submitit_local", "seed=0"],
    ],
)
def test_launcher_reproduces_single_run(short_run_arguments, finished_run, tmp_path, launcher):
    process = start_process("-m", *short_run_arguments, *launcher, f"out={tmp_path}")
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert have_identical_weights(tmp_path / "0", finished_run)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "offline"),
        ({"WANDB_MODE": "online"}, "offline"),
        ({"WANDB_API_KEY": "k"}, "online"),
        ({"WANDB_API_KEY": "k", "WANDB_MODE": "offline"}, "offline"),
        ({"WANDB_API_KEY": "k", "WANDB_MODE": "disabled"}, "disabled"),
    ],
)
def test_wandb_is_online_only_with_api_key(environment, expected, monkeypatch):
    monkeypatch.setattr("os.environ", environment)
    assert get_wandb_mode() == expected
