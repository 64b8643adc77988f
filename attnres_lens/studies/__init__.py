"""The results of a sweep, from its folder of runs. Nothing here imports torch."""
