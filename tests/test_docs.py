import re
import shlex
import shutil

import pytest

from tests.helpers import ROOT, STORED_MODEL, have_identical_weights, read_metric, read_results


def read_code_blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def working_directory(foggy, tmp_path, monkeypatch):
    """Holds the files that the docs' examples use."""
    shutil.copy(STORED_MODEL, tmp_path / "source.safetensors")
    shutil.copytree(foggy, tmp_path / "foggy")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_python_api_examples(working_directory, capsys):
    namespace = {}
    exec("\n".join(read_code_blocks("python.md", "python")), namespace)
    assert "'car'" in capsys.readouterr().out
    assert namespace["scores"].ap50 == namespace["run"].results["ap50"] > 0
    assert have_identical_weights(working_directory / "adapted.safetensors", working_directory / "run")
    assert (working_directory / "run/report.html").exists()
    namespace["lpld"].save(namespace["model"], "after.safetensors")
    assert have_identical_weights(working_directory / "after.safetensors", STORED_MODEL)


def test_architecture_example(working_directory):
    namespace = {}
    exec(*read_code_blocks("architecture.md", "python"), namespace)
    assert namespace["student"].get_classifier().weight.grad.abs().sum() > 0


def test_custom_method_example(working_directory, run_cli, monkeypatch):
    (working_directory / "my_losses.py").write_text(*read_code_blocks("extending.md", "python"))
    (working_directory / "my_conf/experiment").mkdir(parents=True)
    (working_directory / "my_conf/experiment/temperature.yaml").write_text(
        *read_code_blocks("extending.md", "yaml")
    )
    monkeypatch.syspath_prepend(working_directory)
    command = shlex.split(read_code_blocks("extending.md", "sh")[0])
    arguments = [
        "dataset.target=foggy",
        "weights=source.safetensors",
        "trainer.max_steps=1",
        "logger=csv",
        "out=sweep",
    ]
    assert run_cli(*command[2:], *arguments) == 0
    cold, warm = (read_metric(working_directory / "sweep" / job, "loss/temperature")[0][1] for job in "01")
    assert cold > warm > 0
    assert read_results(working_directory / "sweep/0")["method"] == "temperature"


def test_links_between_pages_resolve():
    links = [
        page.parent / link
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
