"""One decoder, and a small description of each model family."""
