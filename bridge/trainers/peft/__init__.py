"""PEFT's adapters: their folders, and merging a LoRA into its base model."""
