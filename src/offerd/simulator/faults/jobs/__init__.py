"""Runs in which the jobs framework is the scheduler, and suffers faults too. Begin with `run`."""
