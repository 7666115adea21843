"""The public functions: PyTorch-style arguments, translated for the operators."""
