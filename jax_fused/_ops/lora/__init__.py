"""Matmuls with adapters: LoRA, DoRA, LoHa and LoKr, on a float or an 8-bit base."""
