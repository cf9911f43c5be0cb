"""A table, and its conversion to CSV, Markdown, LaTeX and the terminal, with escaping for each."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from io import StringIO
from typing import NamedTuple

import rich.box
import rich.table

from lpld.analysis.comparison import Mean
from lpld.evaluation.predictions import escape_invalid_bytes

LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # would be parsed as arguments of a preceding \\
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "–": "--"}
)
MARKDOWN_SPECIAL_CHARACTER = re.compile(r"[\\`*_\[\]<>|$&~]")

Scalar = str | float | None
Cell = Scalar | Mean


def get_number(cell: Cell) -> float:
    """0 for a cell without a number."""
    if isinstance(cell, Mean):
        return cell.value
    return 0 if cell is None or isinstance(cell, str) else cell


class Column(NamedTuple):
    title: str
    number_format: str = ""  # empty for a text column
    has_bars: bool = False  # in HTML, a bar beside each number

    def format_cell(self, cell: Cell) -> str:
        if cell is None:
            return "–"
        if isinstance(cell, Mean):
            return format(cell.value, self.number_format) + ("" if cell.std is None else f" ± {cell.std:.1f}")
        return _normalize_text(format(cell, self.number_format))


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]

    def drop_columns(self, *titles: str) -> "Table":
        """Drop the first column with each title."""
        all_titles = [column.title for column in self.columns]
        dropped = {all_titles.index(title) for title in titles}
        indices = [index for index in range(len(self.columns)) if index not in dropped]
        rows = [[row[index] for index in indices] for row in self.rows]
        return Table([self.columns[index] for index in indices], rows)

    def compute_bar(self, column_index: int, cell: Cell) -> tuple[float, float]:
        """The bar's offset and length in percent. Bar columns with the same format share a scale."""
        number_format = self.columns[column_index].number_format
        values = [0.0]
        for index, column in enumerate(self.columns):
            if column.has_bars and column.number_format == number_format:
                values += [get_number(row[index]) for row in self.rows]
        scale = 100 / (max(values) - min(values) or 1)
        value = get_number(cell)
        return (min(value, 0) - min(values)) * scale, abs(value) * scale

    def to_values(self) -> list[list[Scalar]]:
        """The header, then the unrounded rows. A column of means is followed by their standard deviations."""
        columns: list[list[Scalar]] = []
        for column, *cells in zip(self.columns, *self.rows, strict=True):
            columns.append(
                [column.title, *(cell.value if isinstance(cell, Mean) else cell for cell in cells)]
            )
            if any(isinstance(cell, Mean) for cell in cells):
                columns.append([f"{column.title} sd", *(cell and cell.std for cell in cells)])
        return [list(row) for row in zip(*columns, strict=True)]

    def to_csv(self) -> str:
        buffer = StringIO()
        csv.writer(buffer).writerows(map(_escape_formula, row) for row in self.to_values())
        return buffer.getvalue()

    def to_markdown(self) -> str:
        rows = [[MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\g<0>", text) for text in row] for row in self._format()]
        rows.insert(1, ["--:" if column.number_format else ":--" for column in self.columns])
        return "".join(f"| {' | '.join(row)} |\n" for row in rows)

    def to_latex(self) -> str:
        header, *rows = (
            " & ".join(text.translate(LATEX_ESCAPES) for text in row) + r" \\" for row in self._format()
        )
        alignment = "".join("r" if column.number_format else "l" for column in self.columns)
        body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        lines = [
            r"% Needs \usepackage{booktabs}.",
            rf"\begin{{tabular}}{{{alignment}}}",
            *body,
            r"\end{tabular}",
        ]
        return "\n".join(lines) + "\n"

    def to_rich(self) -> rich.table.Table:
        header, *rows = self._format()
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, collapse_padding=True)
        for title, column in zip(header, self.columns, strict=True):
            table.add_column(title, justify="right" if column.number_format else "left", overflow="fold")
        for row in rows:
            table.add_row(*row)
        return table

    def _format(self) -> list[list[str]]:
        """The header, then the rows."""
        header = [_normalize_text(column.title) for column in self.columns]
        return [header, *(list(map(Column.format_cell, self.columns, row)) for row in self.rows)]


def create_plain_table(titles: Sequence[str], rows: Sequence[Sequence[Cell]]) -> Table:
    """A table without number formats, for CSV."""
    return Table([Column(title) for title in titles], rows)


def _normalize_text(text: str) -> str:
    return " ".join(escape_invalid_bytes(text).split())


def _escape_formula(cell: Scalar) -> Scalar:
    """Spreadsheets evaluate text that starts like a formula, unless it has a leading apostrophe."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell
