"""The errors that users see."""

import shlex
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec
from typing import Any


class AthenaError(Exception):
    """Invalid input or a damaged file. The message names the cause and, where there is one, the remedy."""


def build_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> AthenaError:
    """Return the error for a `name` of some `kind` that is not among the `known` names, with the closest matches."""
    choices = list(known)
    message = f"Unknown {kind} {name!r}."
    close_matches = get_close_matches(str(name), choices, n=3)
    if close_matches:
        message += f" Did you mean {' or '.join(map(repr, close_matches))}?"
    if 0 < len(choices) <= 20:
        message += f" Choose from: {', '.join(choices)}."
    return AthenaError(message)


def require_counts(*, minimum: int = 1, **counts: int) -> None:
    """Raise `AthenaError` for any keyword argument in `counts` that is not an integer of at least `minimum`."""
    for name, count in counts.items():
        if not hasattr(count, "__index__") or count < minimum:
            raise AthenaError(f"{name} must be a whole number of at least {minimum}, not {count!r}.")


def import_optional_dependency(module_name: str, extra_name: str) -> Any:
    """Return the module `module_name`, or raise `AthenaError` with the command that installs the extra `extra_name`."""
    try:
        return import_module(module_name)
    except ImportError as error:
        # Both installers read the extra from the installed package, so Athena need not be in a registry.
        arguments = f'pip install "athena-defense[{extra_name}]"'
        python = shlex.quote(sys.executable)
        command = f"{python} -m {arguments}" if find_spec("pip") else f"uv {arguments} --python {python}"
        raise AthenaError(f"This needs {module_name.partition('.')[0]}. To install it, run: {command}") from error


def format_list(items: Iterable[object], limit: int = 10) -> str:
    """Return the first `limit` of `items`, separated by commas, and the number of those that were omitted."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix
