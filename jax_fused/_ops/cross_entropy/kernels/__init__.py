"""The device code of the loss."""
