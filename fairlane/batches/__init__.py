"""Batch jobs on disk: their input, their answers, and the folder that holds them."""
