"""Training models on text. This package uses the recorder as any user's loop would."""
