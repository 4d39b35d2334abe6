"""Batched wavelet transforms on the device."""
