"""A page of figures: one self-contained HTML file, and each figure's data as CSV."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from lpld.analysis.schema import ANALYSES_DIRECTORY
from lpld.evaluation.predictions import escape_invalid_bytes
from lpld.report.charts import LineStyle, Panel
from lpld.report.tables import Table, get_number
from lpld.utils.files import write_atomically

REPORT_FILE = "report.html"


@dataclass(frozen=True)
class Figure:
    key: str  # the name of its CSV file and of its W&B panel
    title: str
    caption: str = ""
    panels: Sequence[Panel] = ()
    table: Table | None = None  # written as CSV, and shown if there are no panels or images
    legend: Mapping[str, LineStyle] = field(default_factory=dict)
    image_rows: Mapping[str, Sequence[Panel]] = field(default_factory=dict)  # by image name
    compact: bool = False  # four panels per row instead of three


class Section(NamedTuple):
    title: str
    figures: Sequence[Figure]


@dataclass(frozen=True)
class Page:
    title: str
    summary: str
    sections: Sequence[Section]
    headline: Mapping[str, str] = field(default_factory=dict)  # label → value, in large type
    warnings: Sequence[str] = ()

    @property
    def figures(self) -> list[Figure]:
        return [figure for section in self.sections for figure in section.figures]

    def render_html(self) -> str:
        sections = [section for section in self.sections if section.figures]
        html = _create_environment().get_template("page.html").render(page=self, sections=sections)
        return escape_invalid_bytes(html)

    def write(self, directory: Path) -> None:
        (directory / ANALYSES_DIRECTORY).mkdir(exist_ok=True)
        for figure in self.figures:
            if figure.table:
                write_text(directory / ANALYSES_DIRECTORY / f"{figure.key}.csv", figure.table.to_csv())
        write_text(directory / REPORT_FILE, self.render_html())


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(escape_invalid_bytes(text).encode())


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("lpld.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = get_number
    return environment
