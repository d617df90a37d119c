"""Fault runs: a small cluster of real cores and model users, a storm of faults, and the checks that judge it."""
