"""`make gpu-check`: the Triton backend's tests on a real GPU, and then its speed against what the chip can do."""
