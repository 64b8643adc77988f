"""Causal tests: the loss when a part of the mixing is taken away."""
