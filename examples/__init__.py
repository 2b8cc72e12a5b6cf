"""Example models and a migration, used by the demo, the notebooks and the tests."""
