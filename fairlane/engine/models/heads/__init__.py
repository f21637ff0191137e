"""Draft heads: small networks that predict a model's next tokens from its own hidden states."""
