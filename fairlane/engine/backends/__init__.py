"""The operations that a decoder is made of, once for each kind of device."""
