"""The one way from sources to features. `extract.py` shows all of it."""
