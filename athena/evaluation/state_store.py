"""The progress of an evaluation on disk, so that an interrupted run resumes."""

import hashlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

import safetensors.torch
import torch
from torch import Tensor, nn

from athena.attacks.attacked_model import AttackedModel
from athena.core import seeds
from athena.core.errors import AthenaError
from athena.core.files import write_atomically
from athena.core.versions import compute_source_hash

STATE_DIRECTORY = ".progress"
"""The subdirectory of an output directory from which an interrupted command resumes."""
_SUFFIX = ".step"


@dataclass(frozen=True)
class EvaluationStateStore:
    """Tensors filed under a hash of all that they depend on, so that nothing is reused for another model or setting.

    Attributes:
        directory: Where the files are kept. With None, nothing is stored.
        scope: The hash that every key is combined with.
    """

    directory: Path | None
    scope: str = ""

    def narrow(self, *settings: object) -> "EvaluationStateStore":
        """Return the store for results that also depend on `settings`: tensors, or objects with a stable repr."""
        return self if self.directory is None else EvaluationStateStore(self.directory, _hash(self.scope, *settings))

    def narrow_to_model(self, model: AttackedModel) -> "EvaluationStateStore":
        """Return the store for results of today's Athena on `model`, with its weights, code and behavior."""
        if self.directory is None:
            return self
        with seeds.seeded(0, "probe"):
            behavior = model.query_scores(torch.cat([model.sample, seeds.draw_uniform(model.sample)]))
        thresholds = [detector.threshold for detector in model.detectors]
        tensors = [*behavior, *model.module.parameters(), *model.module.buffers()]
        return self.narrow(
            compute_source_hash(),
            torch.__version__,
            *_iterate_code(model.module),
            model.strategy.name,
            thresholds,
            *tensors,
        )

    def read(self, *key: object) -> dict[str, Tensor] | None:
        """Return the tensors stored under `key`, or None if there are none or the file is damaged."""
        if self.directory is not None:
            with suppress(OSError, safetensors.SafetensorError):
                return safetensors.torch.load((self.directory / self._get_file_name(key)).read_bytes())
        return None

    def write(self, tensors: dict[str, Tensor], *key: object) -> None:
        """Store `tensors` under `key`, in place of any earlier ones. If that fails, it warns and the run goes on."""
        if self.directory is not None:
            content = safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in tensors.items()})
            try:
                write_atomically(self.directory / self._get_file_name(key), content)
            except AthenaError as error:
                message = f"The run can't be resumed from {self.directory}: {str(error).rpartition(': ')[2]}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)

    def get_or_compute(self, compute: Callable[[], dict[str, Tensor]], *key: object) -> dict[str, Tensor]:
        """Return the tensors stored under `key`, which are computed and stored first if they are missing."""
        tensors = self.read(*key)
        if tensors is None:
            tensors = compute()
            self.write(tensors, *key)
        return tensors

    def _get_file_name(self, key: tuple[object, ...]) -> str:
        return _hash(self.scope, *key) + _SUFFIX


def clear_state(directory: Path) -> None:
    """Remove the state in `directory`, once its results have been saved elsewhere."""
    for path in directory.glob(f"*{_SUFFIX}"):
        path.unlink()
    with suppress(OSError):
        directory.rmdir()


def encode_text(text: str) -> Tensor:
    """Return `text` as a uint8 tensor that can be stored."""
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def _iterate_code(model: nn.Module) -> Iterator[object]:
    """Yield the bytecode of the model's methods and function attributes, and the files that define them."""
    classes = dict.fromkeys(base for module in model.modules() for base in type(module).__mro__)
    owners = [base for base in classes if base.__module__.partition(".")[0] not in ("athena", "torch", "builtins")]
    attributes = (value for owner in (*owners, *model.modules()) for value in vars(owner).values())
    codes = [code for value in attributes if isinstance(code := getattr(value, "__code__", None), CodeType)]
    yield from map(_describe_code, codes)
    for file_name in dict.fromkeys(code.co_filename for code in codes):
        with suppress(OSError):
            yield Path(file_name).read_bytes()


def _describe_code(code: CodeType) -> tuple[object, ...]:
    """The repr of a code object holds its address, so nested ones are described in turn."""
    constants = [_describe_code(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return code.co_code, code.co_names, constants


def _hash(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
        else:
            digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return digest.hexdigest()[:32]
