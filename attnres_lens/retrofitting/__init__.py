"""Making a pretrained PreNorm model read through depth attention."""
