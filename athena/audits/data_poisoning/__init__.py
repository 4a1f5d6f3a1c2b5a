"""Data poisoning: label flipping, feature collision, backdoors, and screening for them."""
