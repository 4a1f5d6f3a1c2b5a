"""Charts, as PNG for the HTML reports and as PDF or SVG for papers."""

import io
from collections.abc import Mapping, Sequence
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from athena.core.errors import AthenaError
from athena.core.geometry import GEOMETRIES
from athena.core.outputs import write_new_file
from athena.evaluation.results import read_threat

_COLORS = ("#1f5fa8", "#c2571a", "#2e8b57", "#7a4fa3", "#8a8a8a", "#b3261e", "#1b2430", "#c9a400")
_MARKERS = "os^Dv"  # for grayscale print. With 8 colors, a style repeats after 40 series.
_MAX_MARKED_POINTS = 20
_BUDGET_UNITS = {"l0": " (pixels)", "patch": " (side in pixels)"}
_FILE_FORMATS = ("pdf", "svg", "png")

Points = Sequence[Mapping[str, Any]]
"""JSON objects with an x value under some key, and an estimate or None under "accuracy"."""


def save_plot(content: Mapping[str, Any], path: str | PathLike[str]) -> None:
    """Save the plot of robust accuracy against the budget, with one panel for each norm.

    Args:
        content: The `to_json()` of a comparison, a robustness curve, or a study with several budgets.
        path: A new .pdf, .svg or .png file.

    Raises:
        AthenaError: If `content` has no curve, or `path` exists or has another suffix.
    """
    file_path = Path(path).expanduser()
    file_format = file_path.suffix.lower().removeprefix(".")
    if file_format not in _FILE_FORMATS:
        raise AthenaError(f"path must end in .pdf, .svg or .png, got {file_path}.")
    write_new_file(file_path, plot_budgets(content, file_format))


def plot_budgets(content: Mapping[str, Any], file_format: str = "png") -> bytes:
    """Return the plot that `save_plot` saves for `content`, encoded in `file_format`."""
    series_by_norm = _collect_budget_series(content)
    figure = _create_figure(len(series_by_norm))
    for axes, (norm, series) in zip(figure.axes, series_by_norm.items(), strict=True):
        geometry = GEOMETRIES[norm]
        _style_axes(axes, f"{geometry.display_name} budget{_BUDGET_UNITS.get(norm, '')}", "robust accuracy")
        is_in_levels = any(
            read_threat(norm, point).eps_text.endswith("/255")
            for point in chain(content.get("requested_budgets", ()), *series.values())
        )
        lines = {}
        for index, (name, points) in enumerate(series.items()):
            budgets = [point["eps"] * (255 if is_in_levels else 1) for point in points]
            lines[name] = _draw_estimates(axes, budgets, [point["accuracy"] for point in points], index)
        axes.xaxis.set_major_locator(
            MaxNLocator(6, steps=[1, 2, 4, 5, 10], integer=is_in_levels or geometry.is_discrete)
        )
        axes.xaxis.set_major_formatter("{x:g}/255" if is_in_levels else "{x:g}")
        axes.set(xlim=(0, None), ylim=(0, 1))
        if "curves" in content:
            _add_legend(axes, lines)
    return _encode_figure(figure, file_format)


def plot_accuracy(points: Points, x_key: str, x_label: str, y_label: str = "accuracy") -> bytes:
    """Return a PNG of the accuracy of `points`, with its interval, against their values under `x_key`."""
    figure = _create_figure()
    axes = _style_axes(figure.axes[0], x_label, y_label)
    _draw_estimates(axes, [point[x_key] for point in points], [point["accuracy"] for point in points], 0)
    axes.set(xlim=(0, None), ylim=(0, 1))
    return _encode_figure(figure)


def plot_frontier(selection: Mapping[str, Any]) -> bytes:
    """Return a PNG of accuracy against latency, for the `to_json()` of a `selection`."""
    figure = _create_figure()
    axes = _style_axes(figure.axes[0], "milliseconds for one image", "accuracy")
    subsets = selection["frontier"]
    latencies = [1000 * subset["seconds"] for subset in subsets]
    lines = {}
    for index, key in enumerate(("zero_knowledge", "clean")):
        lines[key.replace("_", "-")] = _draw_estimates(axes, latencies, [subset[key] for subset in subsets], index)
        for subset, marker in ((selection["chosen"], "*"), (selection["whole"], "s")):
            axes.plot(1000 * subset["seconds"], subset[key]["value"], marker, color=_COLORS[index], markersize=9)
    for subset, name in ((selection["chosen"], "selected"), (selection["whole"], "all")):
        position = (1000 * subset["seconds"], subset["zero_knowledge"]["value"])
        axes.annotate(f"{name}: {len(subset['members'])}", position, (0, -16), textcoords="offset points", ha="center")
    axes.set(xlim=(0, None), ylim=(0, 1))
    _add_legend(axes, lines)
    return _encode_figure(figure)


def plot_lines(series: Mapping[str, Sequence[Sequence[float]]], x_label: str, y_label: str, log: str = "") -> bytes:
    """Return a PNG of `series`, which are points (x, fraction) by name. `log` names the logarithmic axes: "x", "xy"."""
    figure = _create_figure()
    axes = _style_axes(figure.axes[0], x_label, y_label)
    lines = {
        name: _draw_line(axes, [x for x, _ in points], [y for _, y in points], index)
        for index, (name, points) in enumerate(series.items())
    }
    axes.set(xscale="log" if "x" in log else "linear")
    axes.set(**({"yscale": "log"} if "y" in log else {"ylim": (-0.02, 1.02)}))
    _add_legend(axes, lines)
    return _encode_figure(figure)


def _collect_budget_series(content: Mapping[str, Any]) -> Mapping[str, Mapping[str, Points]]:
    """Return the points of the JSON `content` by norm and model name."""
    if "curves" in content:
        return content["curves"]
    if not content.get("budgets"):
        raise AthenaError("content must be the JSON of a comparison, a curve, or a study with several budgets.")
    norm = content["norm"] if "norm" in content else content["verdicts"][content["headline"]]["threat"]["norm"]
    return {norm: {"model": content["budgets"]}}


def _create_figure(panel_count: int = 1) -> Figure:
    figure = Figure(figsize=(4.6 * panel_count, 3), layout="constrained")
    figure.subplots(1, panel_count)
    return figure


def _style_axes(axes: Axes, x_label: str, y_label: str) -> Axes:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    return axes


def _draw_line(axes: Axes, x_values: Sequence[float], y_values: Sequence[float], series_index: int) -> Line2D:
    marker = _MARKERS[series_index % len(_MARKERS)] if len(x_values) < _MAX_MARKED_POINTS else ""
    color = _COLORS[series_index % len(_COLORS)]
    return axes.plot(x_values, y_values, color=color, marker=marker, markersize=4, clip_on=not marker)[0]


def _draw_estimates(
    axes: Axes, x_values: Sequence[float], estimates: Sequence[Mapping[str, float] | None], series_index: int
) -> Line2D:
    """Draw `estimates` as a line with a band for their intervals. One that is None, as inconclusive, leaves a gap."""
    values, lows, highs = (
        [estimate[key] if estimate else float("nan") for estimate in estimates] for key in ("value", "low", "high")
    )
    line = _draw_line(axes, x_values, values, series_index)
    axes.fill_between(x_values, lows, highs, color=line.get_color(), alpha=0.15, linewidth=0)
    return line


def _add_legend(axes: Axes, lines: Mapping[str, Line2D]) -> None:
    """Name `lines` literally. By default Matplotlib reads "$" as mathematics, and hides names that start with "_"."""
    legend = axes.legend(list(lines.values()), ["name"] * len(lines), frameon=False, fontsize="small")
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set(text=" ".join(name.split()), parse_math=False, usetex=False)


def _encode_figure(figure: Figure, file_format: str = "png") -> bytes:
    buffer = io.BytesIO()
    # Publishers refuse the default Type 3 fonts.
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}):
        figure.savefig(buffer, format=file_format, dpi=160)
    return buffer.getvalue()
