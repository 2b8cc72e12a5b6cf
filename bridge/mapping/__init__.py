"""Only a name: pickles of rules that the first release made refer to `bridge.mapping.rules`."""
