import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import lpld
from tests.helpers import STORED_MODEL, read_results


def run_predict(run_cli, images, output_directory, *arguments):
    status = run_cli(
        "predict",
        f"weights={STORED_MODEL}",
        f"images={images}",
        "precision=fp32",
        f"out={output_directory}",
        *arguments,
    )
    return status, json.loads((output_directory / "predictions.json").read_text(encoding="utf-8"))


def test_boxes_are_in_original_pixels(run_cli, clear, tmp_path):
    image = Image.open(min(clear.glob("JPEGImages/*")))
    (tmp_path / "in/é (1)").mkdir(parents=True)
    image.save(tmp_path / "in/a.png")
    image.resize((1024, 512), Image.Resampling.LANCZOS).save(tmp_path / "in/é (1)/a.PNG")
    status, rows = run_predict(run_cli, tmp_path / "in", tmp_path / "out", "min_score=0.9")
    small_box = min(row["bbox"] for row in rows if row["file_name"] == "a.png")
    large_box = min(row["bbox"] for row in rows if row["file_name"] == "é (1)/a.PNG")
    assert status == 0
    assert min(row["score"] for row in rows) > 0.9
    assert large_box == pytest.approx([4 * value for value in small_box], abs=8)
    assert Image.open(tmp_path / "out/drawn/é (1)/a.PNG.jpg").size == (1024, 512)


def test_predictions_file_scores_like_model(run_cli, foggy, finished_run, tmp_path):
    (tmp_path / "in").mkdir()
    for name in (foggy / "ImageSets/Main/test.txt").read_text().split():
        shutil.copy(foggy / "JPEGImages" / f"{name}.jpg", tmp_path / "in")
    run_predict(run_cli, tmp_path / "in", tmp_path / "out", "draw=false", "trainer.accelerator=cpu")
    predictions = f"predictions={tmp_path / 'out/predictions.json'}"
    assert run_cli("evaluate", f"dataset.target={foggy}", predictions, f"out={tmp_path / 'score'}") == 0
    expected = read_results(finished_run)["source"]["ap50"]
    assert read_results(tmp_path / "score")["ap50"] == pytest.approx(expected)


def test_unreadable_and_unsupported_files_are_reported(run_cli, clear, tmp_path, capsys):
    images = shutil.copytree(clear / "JPEGImages", tmp_path / "in")
    (images / "0-broken.jpg").write_bytes(min(images.iterdir()).read_bytes()[:700])
    (images / "phone.heic").write_bytes(b"")
    status, rows = run_predict(run_cli, images, tmp_path / "out")
    output = capsys.readouterr()
    assert (status, len({row["file_name"] for row in rows})) == (1, 9)
    assert "0-broken.jpg" in output.err
    assert "phone.heic" in output.out


def test_workers_do_not_change_outputs(run_cli, clear, tmp_path):
    images = shutil.copytree(clear / "JPEGImages", tmp_path / "in")
    (images / "0-broken.jpg").write_bytes(b"no image")
    outputs = []
    for workers in (0, 2):
        result = run_predict(run_cli, images, tmp_path / str(workers), f"data.workers={workers}")
        drawings = {path.name: path.read_bytes() for path in tmp_path.glob(f"{workers}/drawn/*")}
        outputs.append((result, drawings))
    assert outputs[0] == outputs[1]
    assert len(set(drawings.values())) == 9


def test_keep_classes_filters_detections(run_cli, clear, tmp_path, capsys):
    images = clear / "JPEGImages"
    _, all_rows = run_predict(run_cli, images, tmp_path / "all", "draw=false")
    _, kept_rows = run_predict(run_cli, images, tmp_path / "kept", "draw=false", "keep_classes=[Car,sign]")
    assert kept_rows == [row for row in all_rows if row["category"] in ("car", "sign")] != all_rows
    assert run_cli("predict", f"weights={STORED_MODEL}", f"images={images}", "keep_classes=[car,cat]") == 1
    assert "no class 'cat'" in capsys.readouterr().err


def test_python_accepts_in_memory_images(clear):
    model, path = lpld.load(STORED_MODEL), min(clear.glob("JPEGImages/*"))
    ((_, expected),) = lpld.predict(model, path)
    array = np.array(Image.open(path))
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    for images, count in [
        (Image.open(path), 1),
        (array, 1),
        (tensor / 255, 1),
        (torch.stack([tensor, tensor]), 2),
        (iter([array, Image.open(path), tensor]), 3),
    ]:
        results = list(lpld.predict(model, images, progress=False))
        assert [index for index, _ in results] == list(range(count))
        assert all(np.array_equal(actual.boxes, expected.boxes) for _, actual in results)
    assert len(expected.boxes)
    with pytest.raises(lpld.LpldError, match="outside 0–1"):
        list(lpld.predict(model, tensor.float()))
