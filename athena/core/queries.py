"""Counting the queries that a model receives."""

from dataclasses import dataclass

from athena.core.errors import AthenaError


class QueryRefusedError(AthenaError):
    """A client has exceeded its query budget, or a monitor has flagged it."""


@dataclass
class QueryCounter:
    """A count of the single inputs sent to a model.

    Attributes:
        budget: The maximum count, or None for no limit.
        spent: The count so far.
    """

    budget: int | None = None
    spent: int = 0

    def spend(self, query_count: int) -> None:
        """Add `query_count` to `spent`.

        Raises:
            QueryRefusedError: If the sum would exceed `budget`. The queries are then not counted.
        """
        if self.budget is not None and self.spent + query_count > self.budget:
            raise QueryRefusedError(
                f"{query_count} queries exceed the query budget of {self.budget}: {self.budget - self.spent} remain."
            )
        self.spent += query_count
