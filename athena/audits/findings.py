"""The result of an audit, in the form that the command and the report display."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from torch import Tensor

from athena.core.image_io import encode_thumbnail
from athena.evaluation.results import FORMAT


@dataclass(frozen=True)
class Table:
    """A titled table of formatted cells, with a `note` to show below it."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


@dataclass(frozen=True)
class Chart:
    """A line chart. `series` maps names to points (x, fraction), and `log` names the logarithmic axes: "x" or "xy"."""

    x_label: str
    y_label: str
    series: Mapping[str, Sequence[Sequence[float]]]
    log: str = ""


@dataclass(frozen=True)
class Gallery:
    """Titled images. `pictures` holds pairs of a base64 PNG and its caption."""

    title: str
    pictures: Sequence[tuple[str, str]]

    @classmethod
    def from_images(cls, title: str, images: Tensor, captions: Iterable[str]) -> Self:
        """Return a gallery of thumbnails of `images` [N,C,H,W] in [0,1], with one of `captions` each."""
        return cls(title, list(zip(map(encode_thumbnail, images), captions, strict=False)))


@dataclass(frozen=True)
class Audit:
    """The result of an audit.

    Attributes:
        kind: The audit's name, such as "membership".
        headline: The main result in one sentence.
        figures: The results as numbers.
        tables: The results as formatted text.
        charts: The curves for the report.
        galleries: The images for the report.
    """

    kind: str
    headline: str
    figures: dict[str, Any] = field(repr=False)
    tables: Sequence[Table] = field(default=(), repr=False)
    charts: Sequence[Chart] = field(default=(), repr=False)
    galleries: Sequence[Gallery] = field(default=(), repr=False)

    def __str__(self) -> str:
        return self.headline

    def to_json(self) -> dict[str, Any]:
        """Return the JSON-serializable content, which `athena.report.render` and `athena.report.save` take."""
        return {"format": FORMAT, **asdict(self)}


def format_percent(fraction: float) -> str:
    """Return `fraction` as a percentage with one decimal place, or two when it is near 0 or 1."""
    return f"{fraction:.2%}" if 0 < fraction < 0.01 or 0.999 < fraction < 1 else f"{fraction:.1%}"
