"""Retrofitting: making a pretrained PreNorm model read through depth attention."""
