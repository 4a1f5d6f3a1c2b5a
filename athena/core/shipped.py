"""The recipes and transformation sets that are installed with the package."""

from pathlib import Path
from typing import Literal

_PACKAGE_DIRECTORY = Path(__file__).parent.parent


def get_shipped_files(kind: Literal["zoo", "transforms"]) -> dict[str, Path]:
    """Return the shipped TOML files by name: recipes for "zoo", and transformation sets for "transforms"."""
    installed_directory = _PACKAGE_DIRECTORY / "shipped" / kind
    directory = installed_directory if installed_directory.is_dir() else _PACKAGE_DIRECTORY.parent / kind
    return {path.stem: path for path in sorted(directory.glob("*.toml"))}
