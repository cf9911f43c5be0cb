import json
import os
import shutil
from itertools import product

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from lpld.config.commands import RuntimeConfig
from lpld.data.demo import write_scenes
from lpld.engine.mean_teacher import MeanTeacherModule
from lpld.models.base import Detector
from lpld.models.model_file import read_model
from lpld.pipelines.common import resolve_hardware
from tests.helpers import STORED_MODEL, have_identical_weights, read_metric, read_results, read_weights


def test_default_adaptation_raises_ap(run_cli, tmp_path):
    target = write_scenes(tmp_path / "scenes", train=30, test=30, fog=True, seed=14)
    arguments = [f"dataset.target={target}", f"weights={STORED_MODEL}", "trainer.max_epochs=2", "logger=csv"]
    assert (
        run_cli("train", *arguments, "trainer.check_val_every_n_epoch=null", f"out={tmp_path / 'run'}") == 0
    )
    results = read_results(tmp_path / "run")
    assert results["method"] == "lpld_plus"
    assert results["ap50_all_points"] > results["source"]["ap50_all_points"] + 5


@pytest.mark.parametrize("labels", ["deleted", "malformed", "of other classes"])
def test_labels_do_not_affect_or_block_adaptation(
    run_cli, short_run_arguments, foggy, finished_run, tmp_path, capsys, labels
):
    target = shutil.copytree(foggy, tmp_path / "target")
    for path in target.glob("Annotations/*"):
        if labels == "deleted":
            path.unlink()
        else:
            text = path.read_text()
            path.write_text(text[:-9] if labels == "malformed" else text.replace("<name>", "<name>other "))
    assert run_cli("train", *short_run_arguments, f"dataset.target={target}", f"out={tmp_path / 'run'}") == 0
    assert have_identical_weights(tmp_path / "run", finished_run)
    assert not have_identical_weights(finished_run, STORED_MODEL)
    results = read_results(tmp_path / "run")
    assert results["ap50"] is results["source"]["ap50"] is None
    output = capsys.readouterr().out
    assert "Nothing was scored" in output
    assert {"deleted": "without labels", "malformed": "test_0000.xml"}.get(labels, "other car") in output


def test_teacher_sees_weak_view_and_student_strong_view(run_cli, short_run_arguments, tmp_path, monkeypatch):
    compute_losses, checks = MeanTeacherModule.compute_losses, []

    def record_inputs(module, batch, generator):
        inputs = {}

        def spy_on(name):
            method = getattr(Detector, name)

            def call(detector, images, *arguments):
                inputs.setdefault(name, []).append((id(detector), id(images[0])))
                return method(detector, images, *arguments)

            patch.setattr(Detector, name, call)

        with monkeypatch.context() as patch:
            spy_on("predict")
            spy_on("compute_losses")
            result = compute_losses(module, batch, generator)
        expected = {
            "predict": [(id(module.teacher), id(batch[0].weak))],
            "compute_losses": [(id(module.student), id(batch[0].strong))],
        }
        checks.append(inputs == expected)
        return result

    monkeypatch.setattr(MeanTeacherModule, "compute_losses", record_inputs)
    assert run_cli("train", *short_run_arguments, "trainer.max_steps=2", f"out={tmp_path}") == 0
    assert checks == [True, True]


def test_mean_teacher_equals_lpld_without_distillation(run_cli, short_run_arguments, finished_run, tmp_path):
    assert run_cli("train", *short_run_arguments, "method=mean_teacher", f"out={tmp_path / 'mt'}") == 0
    assert (
        run_cli("train", *short_run_arguments, "method.terms.distillation=0", f"out={tmp_path / 'off'}") == 0
    )
    assert have_identical_weights(tmp_path / "mt", tmp_path / "off")
    assert not have_identical_weights(tmp_path / "mt", finished_run)
    assert not read_metric(tmp_path / "mt", "loss/lpld")


def test_run_outputs(finished_run):
    results = read_results(finished_run)
    for name in ("rpn_class", "rpn_box", "roi_class", "roi_box", "lpld"):
        assert read_metric(finished_run, f"loss/{name}")[-1][1] > 0
    for name in ("hpl", "lpl"):
        assert read_metric(finished_run, f"pseudo_labels/{name}")[-1][1] > 0
    assert read_metric(finished_run, "ap50/source") == [(0, results["source"]["ap50"])]
    assert read_metric(finished_run, "ap50/student") == [(12, results["student"]["ap50"])]
    assert [step for step, _ in read_metric(finished_run, "ap50/teacher")] == [6, 12]
    assert read_metric(finished_run, "ap50/teacher")[-1][1] == results["ap50"]

    config = yaml.safe_load((finished_run / "config.yaml").read_text())
    assert "auto" not in config["optimizer"].values()
    assert (config["data"]["batch_size"], config["data"]["short_side"], config["hpl"]["threshold"]) == (
        1,
        128,
        0.7,
    )
    run = json.loads((finished_run / "run.json").read_text())
    assert "trainer.max_epochs=2" in run["overrides"]
    assert run["git_commit"] is None or len(run["git_commit"].removesuffix("-dirty")) == 40


@pytest.mark.parametrize("scored", ["weights=model.safetensors", "predictions=predictions.json"])
def test_evaluate_reproduces_run_score(run_cli, foggy, finished_run, tmp_path, scored):
    arguments = [f"dataset.target={foggy}", "trainer.accelerator=cpu", "precision=fp32"]
    assert run_cli("evaluate", *arguments, scored.replace("=", f"={finished_run}/"), f"out={tmp_path}") == 0
    assert read_results(tmp_path)["per_class"] == pytest.approx(read_results(finished_run)["per_class"])


@pytest.mark.parametrize(
    ("override", "is_identical"),
    [("data.workers=2", True), ("seed=1", False), ("method.append_hpl=true", False)],
)
def test_which_settings_change_weights(
    run_cli, short_run_arguments, finished_run, tmp_path, override, is_identical
):
    torch.rand(3)
    assert run_cli("train", *short_run_arguments, override, f"out={tmp_path}") == 0
    assert have_identical_weights(tmp_path, finished_run) == is_identical


def test_keep_classes_limits_pseudo_labels_and_scores(run_cli, short_run_arguments, finished_run, tmp_path):
    assert run_cli("train", *short_run_arguments, "keep_classes=[car,person]", f"out={tmp_path}") == 0
    model = read_model(tmp_path / "model.safetensors")
    assert (len(model.classes), model.detector.kept_classes) == (6, (1, 3))
    assert list(read_results(tmp_path)["per_class"]) == ["car", "person"]
    assert (
        0
        < read_metric(tmp_path, "pseudo_labels/hpl")[0][1]
        < read_metric(finished_run, "pseudo_labels/hpl")[0][1]
    )


def test_raw_thermal_range_is_stored_and_reused(run_cli, short_run_arguments, clear, tmp_path):
    target = shutil.copytree(clear, tmp_path / "target")
    for path in sorted(target.glob("JPEGImages/*")):
        levels = np.asarray(Image.open(path).convert("L"), np.uint16)
        Image.fromarray(7400 + 2 * levels).save(path.with_suffix(".png"))
        path.unlink()
    assert (
        run_cli(
            "train",
            *short_run_arguments,
            f"dataset.target={target}",
            "trainer.max_steps=1",
            f"out={tmp_path / 'run'}",
        )
        == 0
    )
    low, high = read_model(tmp_path / "run/model.safetensors").detector.intensity_range
    assert 7400 <= low < 7500 < 7750 < high <= 7910
    assert read_results(tmp_path / "run")["source"]["ap50"] > 40

    image = target / "JPEGImages/test_0000.png"
    assert (
        run_cli(
            "predict",
            f"weights={tmp_path / 'run'}",
            f"images={image}",
            "precision=fp32",
            f"out={tmp_path / 'one'}",
        )
        == 0
    )
    actual = json.loads((tmp_path / "one/predictions.json").read_text())
    expected = json.loads((tmp_path / "run/predictions.json").read_text())
    assert [row["score"] for row in actual] == [
        row["score"] for row in expected if row["file_name"] == image.name
    ]


def test_file_names_that_are_not_utf8(run_cli, short_run_arguments, foggy, tmp_path):
    target = tmp_path / "target"
    target.mkdir()
    for index, path in enumerate(sorted(foggy.glob("JPEGImages/train*"))):
        name = os.fsdecode(b"caf\xe9%d" % index)
        shutil.copy(path, target / f"{name}.jpg")
        shutil.copy(foggy / "Annotations" / f"{path.stem}.xml", target / f"{name}.xml")
    arguments = [f"dataset.target={target}", "trainer.max_steps=1", "report=true", f"out={tmp_path / 'run'}"]
    assert run_cli("train", *short_run_arguments, *arguments) == 0
    assert read_results(tmp_path / "run")["ap50"] > 0


def test_report_failure_keeps_model_and_fails(run_cli, short_run_arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("lpld.pipelines.outputs.build_run_page", lambda run: 1 / 0)
    assert (
        run_cli("train", *short_run_arguments, "trainer.max_steps=1", "report=true", f"out={tmp_path}") == 1
    )
    assert "model.safetensors and results.json are saved" in capsys.readouterr().err
    assert read_results(tmp_path)["status"] == "finished"
    assert not have_identical_weights(tmp_path, STORED_MODEL)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_run_keeps_fp32_teacher(run_cli, short_run_arguments, tmp_path, precision):
    arguments = ["trainer.max_steps=4", "data.short_side=48", "guard.enabled=false", "hpl.threshold=0.1"]
    assert (
        run_cli("train", *short_run_arguments, *arguments, f"precision={precision}", f"out={tmp_path}") == 0
    )
    for tensor in read_weights(tmp_path).values():
        assert tensor.dtype == torch.float32
        assert tensor.isfinite().all()
    assert not have_identical_weights(tmp_path, STORED_MODEL)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "override"),
    [
        *product(("fp32", "bf16", "fp16"), ("gpu_shortcuts=false", "gpu_shortcuts=true")),
        ("bf16", "compile=true"),
    ],
)
def test_gpu_run_scores_like_cpu_run(
    run_cli, short_run_arguments, finished_run, tmp_path, precision, override
):
    arguments = ["trainer.accelerator=gpu", f"precision={precision}", override]
    assert run_cli("train", *short_run_arguments, *arguments, f"out={tmp_path}") == 0
    actual, expected = read_results(tmp_path), read_results(finished_run)
    tolerance = 0.5 if precision == "fp32" else 5
    assert actual["source"]["ap50"] == pytest.approx(expected["source"]["ap50"], abs=tolerance)
    assert actual["status"] == "finished"
    assert not have_identical_weights(tmp_path, STORED_MODEL)


def test_recipe_sampling_applies_only_to_student():
    model = read_model(STORED_MODEL)
    student = model.detector.create_student(
        model.adaptation.model_copy(update={"samples": 7, "proposals": 33})
    )
    for detector, expected in ((student, (7, 33)), (model.detector, (96, 150))):
        config = detector.get_config()
        assert (config["head"]["samples"], config["rpn"]["train_post_nms"]) == expected


@pytest.mark.parametrize(("setting", "expected"), [("auto", False), (True, True), (False, False)])
def test_gpu_shortcuts_are_opt_in(setting, expected):
    assert resolve_hardware(RuntimeConfig(gpu_shortcuts=setting)).gpu_shortcuts is expected
