"""What every layer shares: the threat model, seeds, input checks, errors and intervals."""
