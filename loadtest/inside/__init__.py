"""Measurements of single parts of Fairlane, which import it: `python -m loadtest.inside`."""
