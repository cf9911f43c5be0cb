"""A two-object image whose analyses are known, and run directories that are built from it."""

import csv
from dataclasses import replace
from html.parser import HTMLParser
from types import SimpleNamespace

import torch
from PIL import Image

from lpld.analysis.builder import build_analysis
from lpld.analysis.runs import StoredRun
from lpld.analysis.schema import ANALYSIS_FILE, write_analysis
from lpld.config.training import TrainConfig, flatten_config
from lpld.data.sample import Sample, Split
from lpld.evaluation.inference import ImageResult, InferenceResult
from lpld.evaluation.results import Results, SplitScores, write_results
from lpld.evaluation.scores import score
from lpld.pipelines.protocol import describe_protocol
from lpld.pipelines.run_directory import claim_run_directory
from lpld.report.run_page import build_run_page
from lpld.structures import Candidates, Detections
from tests.evaluation.build import CROWD, NORMAL, create_labels

# In the resized image, which has half the original's size.
FIRST_OBJECT = (0, 0, 20, 20)
SECOND_OBJECT = (50, 50, 70, 70)
HPL_THRESHOLD = 0.7


def create_image_result(second_score=0.3, class_count=2, class_agnostic=False):
    """The first object is an HPL. The second one is detected with `second_score`."""
    # The reference box, and the logits of the first object's class, of the second's and of the background.
    rows = [
        (FIRST_OBJECT, (5, 0, 0)),  # overlaps the HPL
        ((30, 80, 40, 90), (0, 0, 10)),  # confident background
        (SECOND_OBJECT, (0, 0.5, 1)),  # the correct class, below τ_lc
        ((60, 50, 80, 70), (0, 4, 3)),  # an LPL that is regressed onto the second object
        (SECOND_OBJECT, (3, 0, 4)),  # an LPL of the wrong class
    ]
    reference_boxes, row_logits = (torch.tensor(column).float() for column in zip(*rows, strict=True))
    second_class = min(1, class_count - 1)
    logits = torch.full((len(rows), class_count + 1), -30.0)
    logits[:, second_class] = row_logits[:, 1]
    logits[:, 0] = row_logits[:, 0]
    logits[:, -1] = row_logits[:, 2]
    boxes = reference_boxes[:, None].repeat(1, 1 if class_agnostic else class_count + 1, 1)
    boxes[3, 0 if class_agnostic else second_class] = torch.tensor(SECOND_OBJECT)
    detections = Detections(
        torch.tensor([FIRST_OBJECT, SECOND_OBJECT]).float(),
        torch.tensor([0.9, second_score]),
        torch.tensor([0, second_class]),
    )
    candidates = Candidates(boxes, logits, reference_boxes, torch.empty(len(rows), 0))
    return ImageResult(candidates, detections, (100, 100), (200, 200))


def create_inference_result(*image_results, kept_classes=None):
    predictions = [result.to_prediction() for result in image_results]
    return InferenceResult(predictions, dict(enumerate(image_results)), kept_classes)


def write_split(directory, classes=("a", "b"), names=("0.png", "1.png"), labelled=True):
    """The dataset lists the model's `classes` in reverse order."""
    directory.mkdir(exist_ok=True)
    first_class = len(classes) - 1
    second_class = max(0, len(classes) - 2)
    labels = create_labels(
        (first_class, 0, 0, 40, 40, NORMAL),
        (second_class, 100, 100, 140, 140, NORMAL),
        (first_class, 60, 160, 80, 180, CROWD),
    )
    for name in names:
        Image.new("RGB", (200, 200), "gray").save(directory / name, "PNG")
    samples = tuple(
        Sample(directory / name, name, (200, 200), labels if labelled else None) for name in names
    )
    return Split(f"test split of {directory}", samples, tuple(classes[::-1]) if labelled else ())


def remove_labels(split, index):
    samples = list(split.samples)
    samples[index] = replace(samples[index], labels=None)
    return replace(split, samples=tuple(samples))


def write_run(
    directory, split, classes=("a", "b"), supervised=False, kept_classes=None, fields=None, **settings
):
    """The source model misses the second object, and the teacher detects it in the last of two images.

    `fields` replaces fields of the `Results`, and `settings` are those of the `TrainConfig`.
    """
    config = TrainConfig.model_validate({"out": directory, "dataset": {"name": "custom"}, **settings})
    complete = create_image_result(0.8, len(classes))
    incomplete = complete._replace(detections=complete.detections[:1])
    inference_results = {
        "source": create_inference_result(incomplete, incomplete, kept_classes=kept_classes),
        "teacher": create_inference_result(incomplete, complete, kept_classes=kept_classes),
    }
    if supervised:
        del inference_results["source"]
    scores = dict.fromkeys(inference_results, SplitScores())
    if split.labelled:
        for name, result in inference_results.items():
            scores[name] = SplitScores.from_scores(
                score(split, result.predictions, classes, True, kept_classes)
            )
    protocol = describe_protocol(SimpleNamespace(protocol={}), split, "the teacher", "the last teacher")
    results = Results.create(
        scores["teacher"], method=config.method.name, source=scores.get("source"), protocol=protocol
    )
    results = results.model_copy(update=fields)

    with claim_run_directory(config, "data"):
        write_results(directory, results)
    write_metrics(directory / "metrics.csv", classes, results.source and results.source.ap50)
    run = StoredRun(directory, flatten_config(config.model_dump(mode="json")), results)
    if config.report:
        analysis = build_analysis(split, inference_results, classes, HPL_THRESHOLD, config.lpl)
        write_analysis(directory / ANALYSIS_FILE, analysis)
        build_run_page(run).write(directory)
    return run


def write_metrics(path, classes, source_ap50):
    """Two epochs, with a NaN loss and an intermediate AP50 that exceeds the final one."""
    teacher_ap50 = None if source_ap50 is None else 99
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        class_columns = [f"hpl_per_class/{name}" for name in classes]
        writer.writerow(["epoch", "ap50/source", "ap50/teacher", "loss/total", *class_columns])
        writer.writerow([0, source_ap50, None, 1, *range(len(classes))])
        writer.writerow([1, None, teacher_ap50, "nan", *range(1, len(classes) + 1)])


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class ParsedPage(HTMLParser):
    """The tags and text nodes of a directory's report.html."""

    def __init__(self, directory):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed((directory / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data.strip())

    @property
    def figure_keys(self):
        return [attributes["id"] for tag, attributes in self.tags if tag == "figure"]

    def __contains__(self, substring):
        return any(substring in text for text in self.texts)
