"""Checks a LoRA adapter that PEFT saved, and rewrites it as the file that the engine reads."""
