"""Text to tokens and back: chat templates, parallel encoding, incremental decoding, stop strings."""
