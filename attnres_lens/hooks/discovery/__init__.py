"""Finding a model's wiring by measurement: trace it, find the sources, then the readers, names and blocks."""
