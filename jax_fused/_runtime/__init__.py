"""Targets, the format of a custom call, its cache, and the native handler that runs it."""
