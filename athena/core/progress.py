"""Progress with the remaining time, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

ProgressCallback = Callable[[float, str], None]
"""Takes the amount of work completed since the last call, and a description of the current step."""

_LOG_INTERVAL_SECONDS = 10


def ignore_progress(amount: float, description: str) -> None:
    """Discard `amount` and `description`: a `ProgressCallback` that shows nothing."""


@contextmanager
def track_progress(title: str, total: float, *, show: bool) -> Iterator[ProgressCallback]:
    """Show a progress bar if standard error is a terminal, and otherwise a line every 10 seconds.

    Args:
        title: The name of the task.
        total: The sum of all amounts that will be reported.
        show: Whether to show anything.

    Yields:
        The callback that reports completed work.
    """
    console = Console(stderr=True)
    if not show or total <= 0:
        yield ignore_progress
    elif console.is_terminal:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        with Progress(*columns, TimeRemainingColumn(), console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total)
            yield lambda amount, description: bar.update(task, advance=amount, description=f"{title}: {description}")
    else:
        yield _create_progress_logger(title, total)


def _create_progress_logger(title: str, total: float) -> ProgressCallback:
    """Print `title`, and return a callback that prints the completed fraction of `total` at intervals."""
    start_time = time.monotonic()
    last_log_time = start_time
    completed = 0.0
    print(title, file=sys.stderr)

    def update_progress(amount: float, description: str) -> None:
        nonlocal completed, last_log_time
        completed = min(total, completed + amount)
        if completed and time.monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            remaining = timedelta(seconds=round((last_log_time - start_time) * (total - completed) / completed))
            print(f"{title}: {description}, {completed / total:.0%} done, about {remaining} remaining", file=sys.stderr)

    return update_progress
