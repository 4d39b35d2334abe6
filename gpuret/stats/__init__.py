"""Distributions and their estimators: tensors in, tensors out, batched over leading axes."""
