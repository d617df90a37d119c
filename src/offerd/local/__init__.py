"""A private master and agents on this machine, for the command line and for tests."""
