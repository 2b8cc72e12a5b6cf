"""Pickles, read without running them and written without importing what they name."""
