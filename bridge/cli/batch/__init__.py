"""Batch exports: a TOML file of jobs, safe to run again and again."""
