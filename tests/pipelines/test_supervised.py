import json
import shutil

import pytest

from lpld.config.dataset import DatasetConfig
from lpld.config.model import SupervisedRecipe
from lpld.data.datasets import open_source, open_target
from lpld.engine.supervised import get_lr_multiplier
from lpld.models.model_file import read_model
from lpld.pipelines import source_model
from tests.data.trees import write_benchmark
from tests.helpers import ROOT, have_identical_weights, read_metric, read_results, start_process

RANDOM_INITIALIZATION = ["model.backbone.imagenet=null", "logger=csv", "report=false", "precision=fp32"]
ONE_ADAPTATION_STEP = ["method=lpld", "guard.enabled=false", "trainer.max_steps=1"]
FEW_PROPOSALS = ["model.head.samples=4", "model.rpn.test_post_nms=3", "data.short_side=48"]


@pytest.fixture
def source_arguments(clear, foggy, tmp_path, monkeypatch):
    monkeypatch.setenv("LPLD_CACHE", str(tmp_path / "cache"))
    return [
        f"dataset.source={clear}",
        f"dataset.target={foggy}",
        "model=demo",
        *RANDOM_INITIALIZATION,
        "source.steps=3",
    ]


@pytest.fixture
def adaptation_arguments(source_arguments):
    return [*source_arguments, *ONE_ADAPTATION_STEP]


def test_source_model_cache_key(run_cli, adaptation_arguments, clear, tmp_path, monkeypatch):
    calls, train_supervised = [], source_model.train_supervised
    monkeypatch.setattr(
        source_model, "train_supervised", lambda *args: calls.append(args) or train_supervised(*args)
    )

    def count_trainings(name, *overrides):
        assert run_cli("train", *adaptation_arguments, *overrides, f"out={tmp_path / name}") == 0
        return len(calls)

    copy = shutil.copytree(clear, tmp_path / "copy")
    unrelated = [
        "seed=5",
        "optimizer.lr=0.1",
        "trainer.max_steps=2",
        "data.batch_size=2",
        f"dataset.source={copy}",
    ]
    assert count_trainings("first") == 1
    assert count_trainings("unrelated", *unrelated) == 1
    (cached,) = tmp_path.glob("cache/source-models/*.safetensors")
    cached.write_bytes(cached.read_bytes()[:1000])
    assert count_trainings("truncated") == 2
    assert count_trainings("reseeded", "source.seed=1") == 3
    label = copy / "Annotations/train_0000.xml"
    label.write_text(label.read_text().replace("</xmax>", ".5</xmax>", 1).replace("</ymin>", ".5</ymin>", 1))
    assert count_trainings("edited", f"dataset.source={copy}") == 4


def test_two_processes_train_one_source_model(adaptation_arguments, tmp_path):
    processes = [start_process(*adaptation_arguments, f"out={tmp_path / name}") for name in "ab"]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert sorted("Training the source model" in output for output in outputs) == [False, True]
    assert have_identical_weights(tmp_path / "a", tmp_path / "b")


def test_weights_need_no_source_data(run_cli, short_run_arguments, tmp_path):
    arguments = ["trainer.max_steps=1", f"dataset.source={tmp_path / 'missing'}", f"out={tmp_path}"]
    assert run_cli("train", *short_run_arguments, *arguments) == 0


def test_method_source_equals_cached_source_model(run_cli, source_arguments, tmp_path, monkeypatch):
    assert run_cli("train", *source_arguments, *ONE_ADAPTATION_STEP, f"out={tmp_path / 'adapted'}") == 0
    monkeypatch.setenv("LPLD_CACHE", str(tmp_path / "other"))
    for method in ("source", "oracle"):
        assert run_cli("train", *source_arguments, f"method={method}", f"out={tmp_path / method}") == 0
    assert have_identical_weights(tmp_path / "source", tmp_path / "adapted/source.safetensors")
    assert not have_identical_weights(tmp_path / "source", tmp_path / "oracle")
    assert read_model(tmp_path / "source/model.safetensors").moments["backbone.stem"].shape == (2, 64)
    results = read_results(tmp_path / "source")
    assert (results["source_domain"]["images"], results["protocol"]["images"]) == (3, 7)


def test_supervised_training_overfits(run_cli, source_arguments, clear, tmp_path):
    arguments = [f"dataset.target={clear}", "dataset.target_splits=[train,train]", "trainer.max_steps=150"]
    arguments += ["method=oracle", "model.supervised.backbone_lr_share=1", f"out={tmp_path / 'run'}"]
    assert run_cli("train", *source_arguments, *arguments) == 0
    assert read_results(tmp_path / "run")["ap50"] > 25


def test_diverging_source_training_is_not_cached(run_cli, adaptation_arguments, tmp_path, capsys):
    assert (
        run_cli(
            "train", *adaptation_arguments, "source.lr=1e30", "source.steps=20", f"out={tmp_path / 'run'}"
        )
        == 1
    )
    assert "Lower source.lr" in capsys.readouterr().err
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


def test_learning_rate_schedule():
    recipe = SupervisedRecipe(warmup_share=0.2, decay_share=0.4)
    multipliers = [get_lr_multiplier(step, 10, recipe) for step in range(10)]
    assert multipliers == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("model", ["r18", "r101", "vgg16", "r50_fpn"])
def test_each_model_trains_and_adapts(run_cli, adaptation_arguments, tmp_path, model):
    arguments = [
        f"model={model}",
        *FEW_PROPOSALS,
        "source.steps=1",
        "hpl.threshold=0.05",
        f"out={tmp_path / 'run'}",
    ]
    arguments += [] if model == "r101" else ["model.head.width=32"]
    assert run_cli("train", *adaptation_arguments, *arguments) == 0
    assert read_metric(tmp_path / "run", "pseudo_labels/hpl")[0][1] > 0
    assert not have_identical_weights(tmp_path / "run", tmp_path / "run/source.safetensors")
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("conf/dataset/*2*.yaml")))
def test_each_benchmark_scores_its_test_split(run_cli, name, tmp_path, monkeypatch):
    write_benchmark(name, tmp_path / "data")
    monkeypatch.setenv("LPLD_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("LPLD_CACHE", str(tmp_path / "cache"))
    arguments = [f"dataset={name}", "model=demo", *RANDOM_INITIALIZATION, *FEW_PROPOSALS, "source.steps=1"]
    assert run_cli("train", *arguments, *ONE_ADAPTATION_STEP, f"out={tmp_path / 'run'}") == 0
    results = read_results(tmp_path / "run")

    # The split's own boxes, as predictions, must score 100 on the classes that the run scored.
    split = open_target(DatasetConfig(name=name), tmp_path / "data").test()
    rows = [
        {
            "file_name": sample.name,
            "category": split.classes[label],
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": 1.0,
        }
        for sample in split.samples
        for (x1, y1, x2, y2), label in zip(sample.labels.boxes.tolist(), sample.labels.classes, strict=True)
    ]
    (tmp_path / "perfect.json").write_text(json.dumps(rows))
    assert (
        run_cli(
            "evaluate",
            f"dataset={name}",
            f"predictions={tmp_path / 'perfect.json'}",
            f"out={tmp_path / 'perfect'}",
        )
        == 0
    )
    perfect = read_results(tmp_path / "perfect")
    assert perfect["per_class"] == pytest.approx(dict.fromkeys(results["per_class"], 100))
    assert results["protocol"]["fingerprint"] == perfect["protocol"]["fingerprint"]
    assert results["instances"] == perfect["instances"]
    assert results["ap50"] < 100
    assert (
        results["protocol"]["source_data"]
        == open_source(DatasetConfig(name=name), tmp_path / "data").protocol
    )
