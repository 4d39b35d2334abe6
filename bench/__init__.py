"""Measurements beside peers and floors. Run `python -m bench --help`."""
