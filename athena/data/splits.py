"""Recognizing the training and test splits by the names of directories, files and table cells."""

import re
from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from athena.core.errors import AthenaError, format_list
from athena.data.image_directories import contains_images, list_visible_entries

SPLIT_ROLES = {"train": ("train",), "test": ("test", "validation")}
"""For each value of `split`, the roles that can supply it, in order of preference."""

_ROLE_PATTERNS = {
    "train": "train|training|trainval",
    "test": "test|testing|holdout",
    "validation": "val|valid|validation|validate|dev|eval|evaluation",
}
_FILLER_PATTERN = "set|data|dataset|split|images?|imgs?|labels?|annotations?|dir|folder|public|private"
_MAX_OTHER_DIRECTORIES = 2


class SplitName(NamedTuple):
    """A name such as "seg_train": its `role` ("train", "test" or "validation"), and its other words ("seg")."""

    role: str
    qualifier: str


@lru_cache(1024)
def parse_split_name(name: str) -> SplitName | None:
    """Parse a `name` such as "train", "TestSet", "val2017" or "seg_test", or return None if it names no one role."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", name)]
    roles = {
        role: word
        for word in words
        for role, pattern in _ROLE_PATTERNS.items()
        if re.fullmatch(f"(?:{pattern})(?:{_FILLER_PATTERN})?", word)
    }
    if len(roles) != 1:
        return None
    [(role, role_word)] = roles.items()
    other_words = (word for word in words if word != role_word and not re.fullmatch(_FILLER_PATTERN, word))
    return SplitName(role, " ".join(other_words))


def choose_role(split: str, roles: Collection[str | None]) -> str | None:
    """Return the preferred one of `roles` that supplies `split`, or None."""
    return next((role for role in SPLIT_ROLES[split] if role in roles), None)


def get_directory_role(table_path: Path, file: Path) -> str | None:
    """Return the role of the outermost split directory between `table_path` and `file`, if there is one."""
    directories = file.parts[len(table_path.parent.parts) : -1]
    return next((name.role for name in map(parse_split_name, directories) if name and not name.qualifier), None)


def find_split_directories(root: Path) -> dict[str, Path]:
    """Return the split directories in `root` by role, or nothing if its subdirectories are classes.

    Raises:
        AthenaError: If they could be either, or two directories have one role.
    """
    directories = [entry for entry in list_visible_entries(root) if entry.is_dir()]
    groups: dict[str, dict[Path, str]] = defaultdict(dict)
    for directory in directories:
        name = parse_split_name(directory.name)
        if name is not None and contains_images(directory):
            groups[name.qualifier][directory] = name.role
    # "seg_train" is a split only beside "seg_test", since "bullet_train" and "test_tube" are classes.
    roles = next((group for group in groups.values() if len(set(group.values())) > 1), groups.get("", {}))
    if not roles:
        return {}
    others = [directory for directory in directories if directory not in roles and contains_images(directory)]
    has_class_directories = any(map(_has_image_subdirectories, roles))
    if others and len(roles) == 1 and not has_class_directories:
        return {}
    if others and (len(roles) == 1 or not has_class_directories or len(others) > _MAX_OTHER_DIRECTORIES):
        raise AthenaError(
            f"In {root}, {format_list(path.name for path in roles)} could be splits, or classes like "
            f"{format_list((path.name for path in others), 3)}. For a split, give the path of its own directory. "
            "For a class, rename the directory, or list the images in a label file."
        )
    if len(set(roles.values())) < len(roles):
        names = format_list(path.name for path in roles)
        raise AthenaError(f"{root} has several directories for one split among {names}. Give the path of one.")
    return {role: directory for directory, role in roles.items()}


def _has_image_subdirectories(directory: Path) -> bool:
    return any(entry.is_dir() and contains_images(entry) for entry in list_visible_entries(directory))
