"""Listing the images of a directory: by label file, by split, by class directory, or unlabeled."""

import re
from pathlib import Path

from athena.core.errors import AthenaError, format_list
from athena.core.outputs import is_output_directory
from athena.data.class_names import encode_class_names, normalize_class_name, sort_class_names
from athena.data.image_directories import (
    IMAGE_SUFFIXES,
    FileListing,
    contains_images,
    find_image_files,
    is_image_file,
    list_visible_entries,
)
from athena.data.label_files import read_label_file
from athena.data.splits import choose_role, find_split_directories, get_directory_role, parse_split_name
from athena.data.tables import TABLE_SUFFIXES, read_table

_TOOL_DIRECTORY_PATTERN = re.compile(
    r"\.(athena-.*|_.*|git|hg|svn|dvc|.*cache|ipynb_checkpoints|venv|idea|vscode|thumb.*|trash.*|appledouble|@__thumb)",
    re.IGNORECASE,
)
_WORDNET_PREFIX_PATTERN = re.compile(r"n\d{8}(?![^\W_])")


def list_directory(root: Path, split: str) -> FileListing:
    """List the images of `split` in the dataset directory `root`, or all of them if it has no splits.

    Raises:
        AthenaError: If the layout is ambiguous, the split is missing, or there are no images.
    """
    tables = [entry for entry in list_visible_entries(root) if entry.suffix.lower() in TABLE_SUFFIXES]
    for table in tables:
        if table.stem.lower() == "labels" or (table.stem.lower() == "metadata" and _is_label_table(table)):
            listing = read_label_file(table, split)
            if not _is_of_another_split(listing, table, split):
                return listing
    split_tables = _find_split_tables(tables)
    split_directories = find_split_directories(root) if choose_role(split, split_tables) is None else {}
    split_paths = split_directories or split_tables
    if not split_paths:
        return _list_class_directories(root)
    role = choose_role(split, split_paths)
    if role is None:
        names = format_list(path.name for path in split_paths.values())
        raise AthenaError(f"{root} has no {split} split, only {names}. Give the path of that itself to use it.")
    return list_directory(split_paths[role], split) if split_directories else read_label_file(split_paths[role], split)


def _is_of_another_split(listing: FileListing, table: Path, split: str) -> bool:
    """Whether `table` lists only another split's directory, as Kaggle's labels.csv lists train/ and not test/."""
    roles = {get_directory_role(table, file) for file in listing.files}
    if None in roles or choose_role(split, roles) is not None:
        return False
    return choose_role(split, find_split_directories(table.parent)) is not None


def _find_split_tables(tables: list[Path]) -> dict[str, Path]:
    """Return, by role, the label files among `tables` that are named after a split, such as test_labels.csv."""
    tables_by_role: dict[str, Path] = {}
    for table in tables:
        name = parse_split_name(table.stem)
        if name is None or name.qualifier or not _is_label_table(table):
            continue
        if tables_by_role.setdefault(name.role, table) != table:
            raise AthenaError(f"Both {tables_by_role[name.role]} and {table} label one split. Give the path of one.")
    return tables_by_role


def _is_label_table(path: Path) -> bool:
    table = read_table(path)
    return table is not None and table.columns.label is not None


def _list_class_directories(root: Path) -> FileListing:
    """List `root`, whose subdirectories are classes or which is one flat directory of images."""
    entries = list_visible_entries(root)
    loose_files = [entry for entry in entries if not entry.is_dir() and is_image_file(entry)]
    files_by_class: dict[str, list[Path]] = {}
    for directory in [*_find_dotted_class_directories(root), *entries]:
        if not directory.is_dir() or is_output_directory(directory):
            continue
        files = list(find_image_files(directory))
        # An empty directory keeps its class index. One of other files, such as annotations or a zoo, is no class.
        if files or not list_visible_entries(directory):
            name = normalize_class_name(directory.name)
            if files_by_class.setdefault(name, files) is not files:
                raise AthenaError(f"{root} has two directories named {name!r}, in two Unicode forms. Merge them.")
    if not any(files_by_class.values()):
        return _list_flat_directory(root, loose_files)
    stray_names = [file.name for file in loose_files if file.suffix.lower() in IMAGE_SUFFIXES]
    if stray_names:
        raise AthenaError(f"These images in {root} are in no class directory: {format_list(stray_names)}. Move them.")
    classes = sort_class_names(files_by_class)
    files = [file for name in classes for file in files_by_class[name]]
    return FileListing(files, [label for label, name in enumerate(classes) for _ in files_by_class[name]], classes)


def _find_dotted_class_directories(root: Path) -> list[Path]:
    """Return the hidden directories of images that are named like a number, such as ".22".

    Raises:
        AthenaError: If another hidden directory holds images and belongs to no known tool.
    """
    directories = [
        entry
        for entry in root.glob(".*/")
        if not _TOOL_DIRECTORY_PATTERN.fullmatch(entry.name) and contains_images(entry)
    ]
    for directory in directories:
        if not directory.name[1].isdecimal():
            raise AthenaError(
                f"The hidden directory {directory} holds images. If it is a class, remove the dot from its name. "
                "If not, move it away."
            )
    return directories


def _list_flat_directory(root: Path, files: list[Path]) -> FileListing:
    """List `files` without labels, or by the WordNet ids that all of their names start with."""
    if not files:
        raise AthenaError(f"{root} holds no images: expected image files, class directories, labels.csv or IDX files.")
    if not all(_WORDNET_PREFIX_PATTERN.match(file.name) for file in files):
        return FileListing(files)
    labels, classes = encode_class_names([file.name[:9] for file in files])
    return FileListing(files, labels, classes, are_labels_from_file_names=True)
