"""Judging methods: labels, retrieval scores, tuning, and the fit of the model to a picture."""
