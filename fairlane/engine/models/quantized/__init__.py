"""The layouts of quantized checkpoints: one file for each quant_method, and a line in registry.py."""
