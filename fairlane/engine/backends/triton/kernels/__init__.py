"""Triton kernels, each with the function that launches it. They import only torch and triton.

Activations are contiguous [row, width]. A launch depends only on shapes and never on what a tensor holds, so it can be
captured. Counts that vary between steps are not specialised on, or a step could meet a variant that is not compiled
yet.
"""
