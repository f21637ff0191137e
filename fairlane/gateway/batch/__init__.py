"""Batch jobs: their routes, and the running of them."""
