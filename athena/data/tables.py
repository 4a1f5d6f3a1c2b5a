"""Parsing a label file's delimited text strictly, and finding its columns."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path, PurePath
from typing import NamedTuple

from athena.core.errors import AthenaError
from athena.core.files import read_text
from athena.data.image_directories import IMAGE_SUFFIXES

MAX_BYTES = 2**29
TABLE_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 20
_MAX_HEADER_LENGTH = 2**16

# Patterns of lowercase headers without separators, in order of preference.
_FILE_HEADERS = (
    "(?:image|img|photo|picture)?(?:file)?paths?",
    "(?:image|img|photo|picture)?(?:file|filename|fname)s?",
    "(?:image|img|photo|picture)(?:name)?s?",
    "(?:image|img|photo|picture|file)ids?",
    "id|idcode|name",
)
_INDEX_HEADERS = ("(?:class|label)(?:index|idx)",)
_ID_HEADERS = ("(?:class|label|category)id",)
_LABEL_HEADERS = (
    "(?:class|label|category)name",
    "labels?",
    "class(?:es)?",
    "category",
    "target",
    *_INDEX_HEADERS,
    *_ID_HEADERS,
)
_SPLIT_HEADERS = ("(?:data)?split|splitname", "(?:data|sub)?sets?|partition|usage|phase", "is(?:train|test|val)[a-z]*")


class Row(NamedTuple):
    """The stripped `cells` of a record that starts on `line_number`."""

    line_number: int
    cells: list[str]

    def get_cell(self, column: int) -> str:
        """Return the cell in `column`, or "" if the row is shorter."""
        return self.cells[column] if column < len(self.cells) else ""


class Columns(NamedTuple):
    """The indices of a table's columns, or None for one that it lacks."""

    file: int
    label: int | None = None
    class_index: int | None = None
    class_id: int | None = None
    split: int | None = None


@dataclass(frozen=True)
class Table:
    """A label file's `header` (empty if it has none), its `columns`, and its data `rows`."""

    header: list[str]
    columns: Columns
    rows: list[Row]


class _FirstLine(NamedTuple):
    """A line that can start the table when it is split at `delimiter`."""

    line_index: int
    delimiter: str
    cells: list[str]
    columns: Columns


def read_table(path: Path) -> Table | None:
    """Parse the label file at `path`, or return None if it has no column of files.

    Raises:
        AthenaError: If it is unreadable or malformed. The message gives the line number.
    """
    lines = list(io.StringIO(read_text(path, MAX_BYTES)))
    candidates = []
    for line_index, delimiter in product(range(min(len(lines), _MAX_HEADER_LINE)), _DELIMITERS):
        cells = _split_line(lines[line_index], delimiter)
        columns = _find_columns(cells)
        if columns is not None:
            candidates.append(_FirstLine(line_index, delimiter, cells, columns))
    if not candidates:
        return None
    line_index, delimiter, cells, columns = min(candidates, key=_rank_first_line)
    header = [] if _is_image_name(cells[0]) else cells
    rows = _parse_rows(path, lines, line_index if header else 0, delimiter)
    rows = [row for row in rows if row.cells != header]
    _check_row_boundaries(path, rows, columns, len(cells), delimiter)
    return Table(header, columns, rows)


def _rank_first_line(line: _FirstLine) -> tuple[bool, bool, bool]:
    """Rank a header before a bare row, and both before a single cell, which may be a title such as "Images"."""
    return sum(map(bool, line.cells)) < 2, _is_image_name(line.cells[0]), line.columns.label is None


def _split_line(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line[:_MAX_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def _is_image_name(cell: str) -> bool:
    return PurePath(cell).suffix.lower() in IMAGE_SUFFIXES


def _find_columns(cells: list[str]) -> Columns | None:
    """Return the columns that `cells` name, if they are a header or the first of bare (file, label) rows."""
    if len(cells) == 2 and _is_image_name(cells[0]):
        return Columns(file=0, label=1)
    headers = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]

    def find_column(patterns: tuple[str, ...]) -> int | None:
        matches = (index for pattern in patterns for index, name in enumerate(headers) if re.fullmatch(pattern, name))
        return next(matches, None)

    file_column = find_column(_FILE_HEADERS)
    if file_column is None:
        return None
    label_column = find_column(_LABEL_HEADERS)
    split_column = find_column(_SPLIT_HEADERS)
    other_columns = [index for index, name in enumerate(headers) if name and index not in (file_column, split_column)]
    if label_column is None and len(other_columns) == 1:  # as in "id,breed"
        is_identifier = any(re.fullmatch(pattern, headers[other_columns[0]]) for pattern in _FILE_HEADERS)
        label_column = None if is_identifier else other_columns[0]
    return Columns(file_column, label_column, find_column(_INDEX_HEADERS), find_column(_ID_HEADERS), split_column)


def _parse_rows(path: Path, lines: list[str], start_index: int, delimiter: str) -> list[Row]:
    """Return the records from `lines[start_index]` on that are not blank."""
    reader = csv.reader(islice(lines, start_index, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    line_number = start_index + 1
    try:
        for cells in reader:
            rows.append(Row(line_number, [cell.strip() for cell in cells]))
            line_number = start_index + reader.line_num + 1
    except csv.Error as error:
        raise AthenaError(f"{path}, line {line_number}: {error}. Check that each quote is closed.") from error
    return [row for row in rows if any(row.cells)]


def _check_row_boundaries(path: Path, rows: list[Row], columns: Columns, column_count: int, delimiter: str) -> None:
    """Reject the two faults that are valid CSV: an unquoted delimiter, and two stray quotes that enclose rows."""
    usual_count = max(column_count, Counter(len(row.cells) for row in rows).most_common(1)[0][0]) if rows else 0
    last_column = max(columns.file, columns.label or 0)
    for line_number, cells in rows:
        if any(cells[column_count:]) or (len(cells) > usual_count and any(cells[last_column + 1 :])):
            raise AthenaError(
                f"{path}, line {line_number}: expected {column_count} cells, got {len(cells)}: {cells}. "
                f"Put a value that contains {delimiter!r} in double quotes."
            )
        enclosed_lines = [line for cell in cells if "\n" in cell for line in cell.split("\n")[1:]]
        for enclosed_cells in (line.split(delimiter) for line in enclosed_lines):
            enclosed_name = Row(line_number, enclosed_cells).get_cell(columns.file).strip()
            is_like_id_row = len(enclosed_cells) >= column_count and re.fullmatch(r"\S*\d\S*", enclosed_name)
            if _is_image_name(enclosed_name) or is_like_id_row:
                raise AthenaError(f"{path}, line {line_number}: a quote is not closed, and encloses the next rows.")
