"""PATE: a student that learns from the noisy votes of teachers, who alone were trained on the private data."""

from athena.privacy.copies import find_copies
from athena.privacy.ledger import BudgetSpent, Ledger
from athena.privacy.pate import Student, train_pate

__all__ = ["BudgetSpent", "Ledger", "Student", "find_copies", "train_pate"]
