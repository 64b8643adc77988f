"""Training our own models on text: a plain user of the recorder."""
