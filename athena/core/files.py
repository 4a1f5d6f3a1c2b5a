"""Reading text and TOML files, and writing files atomically."""

import os
import secrets
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from athena.core.errors import AthenaError

MAX_TOML_BYTES = 2**20


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`, so that a process killed at any time leaves either the old file or the new one.

    Raises:
        AthenaError: If the file or its directory can't be written.
    """
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise AthenaError(f"Can't write {path}: {error.strerror}.") from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def read_text(path: Path, max_bytes: int) -> str:
    """Return the UTF-8 text at `path`, without a byte order mark.

    Raises:
        AthenaError: If the file is unreadable, larger than `max_bytes`, or not UTF-8.
    """
    try:
        if path.stat().st_size > max_bytes:
            raise AthenaError(f"{path} is larger than the limit of {max_bytes >> 20} MiB for such a file.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise AthenaError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise AthenaError(f"{path} is not UTF-8 text. If it is a text file, save it as UTF-8.") from error


def read_toml(path: Path) -> dict[str, Any]:
    """Return the parsed TOML file at `path`.

    Raises:
        AthenaError: If the file is unreadable, invalid or empty.
    """
    try:
        content = tomllib.loads(read_text(path, MAX_TOML_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise AthenaError(f"{path} is not valid TOML: {error}.") from error
    if not content:
        raise AthenaError(f"{path} is empty.")
    return content


def format_validation_errors(error: ValidationError) -> str:
    """Return every problem in a pydantic `error` on one line, each after the path of its field."""
    problems = ((".".join(map(str, problem["loc"])), problem["msg"]) for problem in error.errors())
    return "; ".join(f"{field}: {message}" if field else message for field, message in problems)
