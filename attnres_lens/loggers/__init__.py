"""Sending records to W&B and TensorBoard. It all works in the light install, so nothing here uses plotly."""
