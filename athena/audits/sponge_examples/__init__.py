"""Availability: sponge examples, and the timing side channel of a vote."""
