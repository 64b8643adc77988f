"""From a running torch model to labelled records. Tensors stop here."""
