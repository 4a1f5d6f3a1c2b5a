"""The versions of Athena and of the libraries that results depend on."""

import configparser
import hashlib
import platform
from functools import cache
from importlib import metadata
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_DISTRIBUTION_NAME = "athena-defense"
_LIBRARIES = ("torch", "torchvision", "kornia", "numpy", "scipy")


@cache
def get_athena_version() -> str:
    """Return the version in the checkout's setup.cfg if Athena runs from a checkout, or else the installed one."""
    setup = configparser.ConfigParser(interpolation=None)
    setup.read(_PACKAGE_DIRECTORY.parent / "setup.cfg", encoding="utf-8")
    if setup.get("metadata", "name", fallback=None) == _DISTRIBUTION_NAME:
        return setup["metadata"]["version"]
    return get_library_version(_DISTRIBUTION_NAME)


@cache
def get_library_version(name: str) -> str:
    """Return the version of the installed distribution `name`, or "unknown" if it has no metadata."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "unknown"


@cache
def compute_source_hash() -> str:
    """Return the SHA-256 of Athena's Python files, which tells apart two states of one version."""
    paths = sorted(_PACKAGE_DIRECTORY.rglob("*.py"), key=Path.as_posix)
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def collect_versions() -> dict[str, str]:
    """Return the versions of Athena, Python and the numerical libraries by name, and the hash of Athena's source."""
    return {
        "athena": get_athena_version(),
        "athena_source_sha256": compute_source_hash(),
        "python": platform.python_version(),
        **{name: get_library_version(name) for name in _LIBRARIES},
    }
