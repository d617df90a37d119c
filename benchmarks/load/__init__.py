"""Simulated agents and frameworks, and the workloads that they put on a master."""
