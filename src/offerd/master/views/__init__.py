"""The master's state as operators and their tools read it."""
