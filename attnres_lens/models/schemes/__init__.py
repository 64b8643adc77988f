"""Residual schemes: how a sublayer's input is built from earlier outputs."""
