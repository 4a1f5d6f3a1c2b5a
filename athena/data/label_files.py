"""Reading a CSV file of image paths and labels."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from athena.core.errors import AthenaError, format_list
from athena.data.class_names import are_numbers, encode_class_names, normalize_class_name
from athena.data.image_directories import FileListing, find_image_files
from athena.data.splits import choose_role, get_directory_role, parse_split_name
from athena.data.tables import Row, Table, read_table

# "7.0" is the integer 7 as pandas or a spreadsheet writes it. "7.000" may be seven thousand.
_INTEGER_PATTERN = re.compile(r"(\d{1,18})(?:[.,](?!000$)0*)?")
_FULLWIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def read_label_file(path: Path, split: str | None) -> FileListing:
    """List the images in the label file at `path`, whose file names are relative to its directory.

    Args:
        path: The CSV or TSV file.
        split: "train" or "test", which selects rows if a column or the files' directories divide them. None keeps all.

    Returns:
        The files, with labels if the table has a column of them.

    Raises:
        AthenaError: If the file is malformed or ambiguous, or lists a missing image.
    """
    table = read_table(path)
    if table is None:
        raise AthenaError(f"{path} must be a .npz file, or a CSV whose header names a 'file' and a 'label' column.")
    if table.columns.label is None and split is not None and sum(map(bool, table.header)) > 1:
        raise AthenaError(f"{path} has no label column among {format_list(table.header)}. Rename one to 'label'.")
    if not table.rows:
        raise AthenaError(f"{path} lists no images.")
    roles = _read_split_column(path, table)
    files = _FileResolver(path).resolve_rows(table, roles)
    indices = _select_split(path, roles or _find_directory_roles(path, files), split) or range(len(files))
    selected_files = [files[index] for index in indices]
    rows = [table.rows[index] for index in indices]
    label_column = table.columns.label
    # The test rows of a competition's table have empty labels.
    if label_column is None or (_has_values(table.rows, label_column) and not _has_values(rows, label_column)):
        return FileListing(selected_files)
    names = _read_labels(path, rows, label_column)
    _require_one_value(path, rows, selected_files, names, "{key} is labeled both {first!r} and {second!r}")
    return FileListing(selected_files, *_encode_labels(path, table, rows, names))


class _FileResolver:
    """Finds the file that a cell of the label file at `table_path` names: by path, or else by name or bare id."""

    def __init__(self, table_path: Path) -> None:
        self.table_path = table_path

    def resolve_rows(self, table: Table, roles: list[str] | None) -> list[Path]:
        """Return the file of each row. Where several have its name, its role or the table's decides."""
        table_name = parse_split_name(self.table_path.stem)
        table_role = table_name.role if table_name else "train"
        files = []
        missing_names = []
        for index, row in enumerate(table.rows):
            name = row.get_cell(table.columns.file).replace("\\", "/")
            if not name:
                raise AthenaError(f"{self.table_path}, line {row.line_number}: the file name is empty in {row.cells}.")
            matches = self._find_matches(name, roles[index] if roles else table_role)
            if len(matches) > 1:
                raise AthenaError(
                    f"{self.table_path}, line {row.line_number}: {name} could be {format_list(matches, 3)}. "
                    "Give its path relative to the label file."
                )
            files += matches
            missing_names += [] if matches else [f"{name} (line {row.line_number})"]
        if missing_names:
            raise AthenaError(f"{self.table_path} lists files that don't exist: {format_list(missing_names)}.")
        return files

    def _find_matches(self, name: str, role: str) -> list[Path]:
        file = self.table_path.parent / name
        if file.is_file():
            return [file]
        matches = self._files_by_name.get(unicodedata.normalize("NFC", name), [])
        return [file for file in matches if get_directory_role(self.table_path, file) == role] or matches

    @cached_property
    def _files_by_name(self) -> dict[str, list[Path]]:
        """The images below the table's directory, by each trailing part of their path, with and without suffix."""
        files_by_name = defaultdict(list)
        for file in find_image_files(self.table_path.parent):
            parts = file.relative_to(self.table_path.parent).parts
            for start in range(len(parts)):
                name = unicodedata.normalize("NFC", "/".join(parts[start:]))
                for key in {name, name.removesuffix(file.suffix)}:
                    files_by_name[key].append(file)
        return files_by_name


def _has_values(rows: list[Row], column: int) -> bool:
    return any(row.get_cell(column) for row in rows)


def _find_directory_roles(table_path: Path, files: list[Path]) -> list[str] | None:
    """Return each file's role if all are in split directories."""
    roles = [role for role in (get_directory_role(table_path, file) for file in files) if role]
    return roles if len(roles) == len(files) else None


def _read_split_column(path: Path, table: Table) -> list[str] | None:
    """Return each row's role if the table has a split column, by name ("val") or as a flag ("is_valid")."""
    if table.columns.split is None:
        return None
    header = table.header[table.columns.split]
    flag = parse_split_name(header.lower().replace("is", "", 1))
    values = [row.get_cell(table.columns.split) for row in table.rows]
    roles_by_value = {}
    for value in set(values):
        if flag is not None and value.lower() in _BOOLEANS:
            other_role = "test" if flag.role == "train" else "train"
            roles_by_value[value] = flag.role if _BOOLEANS[value.lower()] else other_role
        elif name := parse_split_name(value):
            roles_by_value[value] = name.role
    if not roles_by_value and "split" not in header.lower():
        return None  # a column such as "set" or "phase" with another meaning
    for row, value in zip(table.rows, values, strict=True):
        if value not in roles_by_value:
            raise AthenaError(f"{path}, line {row.line_number}: {header} must be train, val or test, got {value!r}.")
    return [roles_by_value[value] for value in values]


def _select_split(path: Path, roles: list[str] | None, split: str | None) -> list[int] | None:
    """Return the indices of the rows in `split`, or None if the rows are not divided."""
    if split is None or roles is None or len(set(roles)) < 2:
        return None
    chosen_role = choose_role(split, set(roles))
    if chosen_role is None:
        raise AthenaError(f"{path} has no {split} rows, only {format_list(sorted(set(roles)))}.")
    return [index for index, role in enumerate(roles) if role == chosen_role]


def _read_labels(path: Path, rows: list[Row], column: int) -> list[str]:
    """Return the normalized cells of `column`. If all are integers, they lose a suffix such as ".0"."""
    labels = []
    for row in rows:
        cell = row.get_cell(column)
        label = " ".join(normalize_class_name(cell.translate(_FULLWIDTH_TO_ASCII)).split())
        if not label:
            raise AthenaError(f"{path}, line {row.line_number}: the label is empty in {row.cells}.")
        if "\n" in cell or any(unicodedata.category(character) == "Cc" for character in label):
            raise AthenaError(f"{path}, line {row.line_number}: the label {cell!r} has a control character.")
        labels.append(label)
    integers = [match[1] for match in map(_INTEGER_PATTERN.fullmatch, labels) if match]
    return integers if len(integers) == len(labels) else labels


def _encode_labels(path: Path, table: Table, rows: list[Row], names: list[str]) -> tuple[list[int], list[str] | None]:
    """Return the labels and class names. There are no names if only an index column identifies the classes."""
    columns = table.columns
    if columns.class_index is not None:
        indices = _read_class_indices(path, rows, columns.class_index)
        names_by_index = dict(zip(indices, names, strict=True))
        classes = [names_by_index.get(index, "") for index in range(len(names_by_index))]
        are_names_complete = len(set(zip(indices, names, strict=True))) == len(set(classes)) == len(classes)
        return indices, classes if are_names_complete and all(classes) and not are_numbers(classes) else None
    spellings = [str(int(name)) if are_numbers([name]) else name.casefold().rstrip(".") for name in names]
    _require_one_value(path, rows, spellings, names, "{first!r} and {second!r} are both labels. Spell a class one way")
    if columns.class_id is not None:
        ids = _read_labels(path, rows, columns.class_id)
        _require_one_value(path, rows, names, ids, "the class {key!r} has both the ids {first} and {second}")
        _require_one_value(path, rows, ids, names, "the class id {key} is named both {first!r} and {second!r}")
    return encode_class_names(names)


def _read_class_indices(path: Path, rows: list[Row], column: int) -> list[int]:
    indices = []
    for row in rows:
        match = _INTEGER_PATTERN.fullmatch(row.get_cell(column))
        if match is None:
            raise AthenaError(
                f"{path}, line {row.line_number}: the class index must be an integer without separators, "
                f"got {row.get_cell(column)!r}."
            )
        indices.append(int(match[1]))
    return indices


def _require_one_value(path: Path, rows: list[Row], keys: Sequence[object], values: list[str], message: str) -> None:
    """Raise `message`, formatted with key, first and second, if rows with one key have different values."""
    first_values: dict[object, str] = {}
    for row, key, value in zip(rows, keys, values, strict=True):
        if first_values.setdefault(key, value) != value:
            problem = message.format(key=key, first=first_values[key], second=value)
            raise AthenaError(f"{path}, line {row.line_number}: {problem}.")
