"""Tenants' own LoRA adapters: uploading them, managing them, and finding one for a request."""
