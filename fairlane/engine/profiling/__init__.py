"""Profiles of a live engine: its steps, their phases and their kernels."""
