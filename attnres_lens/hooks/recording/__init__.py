"""The recorder: watching the steps of somebody else's training loop, and writing their records to a run."""
