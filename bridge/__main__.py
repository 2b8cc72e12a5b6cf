"""Runs the `statebridge` command as `python -m bridge`."""

from bridge.cli import main

if __name__ == "__main__":
    main()
