"""Downstream scores, from lm-evaluation-harness. Only `evaluating` can be imported without it."""
