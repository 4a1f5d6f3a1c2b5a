"""Reading and writing a zoo's directory: manifest.json, and one safetensors file for each network."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
from filelock import FileLock, Timeout
from pydantic import ValidationError
from torch import Tensor, nn

from athena.core.errors import AthenaError
from athena.core.files import format_validation_errors, write_atomically
from athena.core.outputs import mark_output_directory
from athena.zoo.manifest import FORMAT, Manifest, MemberRecord
from athena.zoo.migration import migrate_manifest

MANIFEST_FILE = "manifest.json"
ZOO_FILE_PATTERNS = (MANIFEST_FILE, "*.safetensors")
PENDING_MANIFEST_FILE = "manifest.pending.json"
"""Records the progress of a run that extends a finished zoo, whose own manifest stays valid until that run ends."""


class DamagedWeightsError(AthenaError):
    """A weights file is missing or differs from its hash. Training that member again repairs the zoo."""


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and be its only writer. The operating system releases the lock if the process is killed.

    Raises:
        AthenaError: If another process holds the lock, or `directory` can't be written.
    """
    lock = FileLock(directory / ".lock", timeout=0)
    try:
        mark_output_directory(directory)
        lock.acquire()
    except Timeout as error:
        raise AthenaError(f"Another run is writing to {directory}. Wait for it, or use another directory.") from error
    except OSError as error:
        raise AthenaError(f"Can't write a zoo to {directory}: {error.strerror}.") from error
    try:
        for partial_file in [*directory.glob(".*.safetensors.*.partial"), *directory.glob(".manifest.*.partial")]:
            partial_file.unlink()
        yield
    finally:
        lock.release()


def read_manifest(directory: Path, file_name: str = MANIFEST_FILE) -> Manifest:
    """Read the manifest `file_name` in `directory`, and migrate it to the current format.

    Raises:
        AthenaError: If the file is missing or invalid, or was written by a later release.
    """
    path = directory / file_name
    if not path.is_file():
        raise AthenaError(f"There is no zoo at {directory}: {path} is missing.")
    try:
        content = json.loads(_read_local_file(directory, file_name).decode("utf-8-sig"))
        if content["format"] not in range(1, FORMAT + 1):
            raise AthenaError(
                f"{path} has format {content['format']}, and this release reads up to {FORMAT}. Upgrade Athena."
            )
        return Manifest.model_validate(migrate_manifest(content))
    except ValidationError as error:
        raise AthenaError(f"{path} is damaged: {format_validation_errors(error)}.") from error
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise AthenaError(f"{path} is damaged: {error!r}.") from error


def write_manifest(directory: Path, manifest: Manifest, file_name: str = MANIFEST_FILE) -> None:
    """Atomically replace the file `file_name` in `directory` with `manifest`."""
    write_atomically(directory / file_name, manifest.model_dump_json(indent=1).encode())


def write_weights(directory: Path, record: MemberRecord, network: nn.Module) -> str:
    """Save the state dict of `network` as `record.file` in `directory`, and return the file's SHA-256."""
    # Cloning separates tied weights, which safetensors does not store.
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in network.state_dict().items()}
    content = safetensors.torch.save(tensors)
    write_atomically(directory / record.file, content)
    return hashlib.sha256(content).hexdigest()


def read_weights(directory: Path, record: MemberRecord, network: nn.Module) -> None:
    """Load `record.file` in `directory` into `network`.

    Raises:
        AthenaError: If the file is missing or damaged, or its tensors are not those of `network`.
    """
    try:
        network.load_state_dict(read_tensors(directory, record))
    except RuntimeError as error:
        raise AthenaError(f"{directory / record.file} does not fit the network: {error}") from error


def read_tensors(directory: Path, record: MemberRecord) -> dict[str, Tensor]:
    """Return the state dict in `record.file` in `directory`.

    Raises:
        AthenaError: If the file is missing or damaged.
    """
    try:
        return safetensors.torch.load(read_verified_bytes(directory, record))
    except safetensors.SafetensorError as error:
        raise AthenaError(f"{directory / record.file} is damaged: {error}.") from error


def read_verified_bytes(directory: Path, record: MemberRecord) -> bytes:
    """Return the content of `record.file` in `directory`.

    Raises:
        DamagedWeightsError: If the file is missing, or its hash is not `record.sha256`.
    """
    path = directory / record.file
    remedy = "Restore it, or run the command that created it again: training repairs only this member."
    if not path.is_file():
        raise DamagedWeightsError(f"{path} is missing. {remedy}")
    content = _read_local_file(directory, record.file)
    if hashlib.sha256(content).hexdigest() != record.sha256:
        raise DamagedWeightsError(f"{path} is damaged: its hash differs from the manifest's. {remedy}")
    return content


def require_no_zoo(directory: Path) -> None:
    """Raise `AthenaError` if `directory` contains a manifest or a weights file."""
    if any(any(directory.glob(pattern)) for pattern in ZOO_FILE_PATTERNS):
        raise AthenaError(f"{directory} already holds a zoo or weights. Choose another directory.")


def _read_local_file(directory: Path, file_name: str) -> bytes:
    """Return the content of `file_name`, which must not be a link that leaves `directory`."""
    path = directory / file_name
    if path.resolve().parent != directory.resolve():
        raise AthenaError(f"{path} is a link to a file outside the zoo. Replace the link with the file.")
    try:
        return path.read_bytes()
    except OSError as error:
        raise AthenaError(f"Can't read {path}: {error.strerror}.") from error
