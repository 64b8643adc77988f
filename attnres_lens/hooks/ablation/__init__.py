"""Ablations: how the loss changes when one part of the mixing is taken away."""
