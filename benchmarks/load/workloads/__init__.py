"""The workloads of versus.py. Each is given a cluster and a scale, and yields (figure, value). Lower is better."""
