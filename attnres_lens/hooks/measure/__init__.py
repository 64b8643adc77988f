"""Measuring in three stages: collect on the device, merge over passes and ranks, then solve and label."""
