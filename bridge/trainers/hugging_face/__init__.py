"""The folders of the Hugging Face Trainer and of accelerate, which share most of their files."""
