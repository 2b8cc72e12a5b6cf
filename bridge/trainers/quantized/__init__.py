"""Quantised Hugging Face folders, and applying their scales."""
