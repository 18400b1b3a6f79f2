"""The scan of Mamba-2, whose decay is one number for each head."""
