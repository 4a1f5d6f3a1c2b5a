"""The manifest's description of a wrapped model."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from athena.classifiers.adapters import ModelKind
from athena.core.image_io import CroppedShape, Preprocessing, Shape


class WrapRecord(BaseModel):
    """How a wrapped model is called.

    Attributes:
        kind: Where its code comes from. The user supplies a "module" or a "function" again.
        mean: Its normalization, as for `load_model`.
        std: Likewise.
        is_bgr: Whether it takes the channels in reverse order.
        crop: The fraction of an image file's shorter side that it takes, where there is no `preprocessing`.
        preprocessing: The exact resize and crop of a named model.
        output: The index or name of the output that holds its class scores, if the user gave one.
        heads: Whether each member's file holds a `LogitCorrection`, as 0.2.0 could train.
        fine_tuned: Whether each member's file holds a fine-tuned copy of all its weights.
        signature: A few of its outputs, which identify a "function" when it is supplied.
        summary: The measurements of `wrap`, as JSON.
    """

    model_config = ConfigDict(extra="forbid")

    kind: ModelKind
    mean: list[float] | None
    std: list[float] | None
    is_bgr: bool = False
    crop: float | None = Field(gt=0, le=1)
    preprocessing: Preprocessing | None = None
    output: int | str | None = None
    heads: bool = False
    fine_tuned: bool = False
    signature: list[float]
    summary: dict[str, Any] | None = None

    def build_shape(self, shape: Shape) -> Shape:
        """Return the manifest's `shape` with the model's resize and crop attached."""
        return CroppedShape.with_crop(shape, self.crop, self.preprocessing)
