"""LoRA adapters: where they apply in a model, and how their files reach a backend's slots."""
