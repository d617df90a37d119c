"""Cpus, memory, processes and GPUs. `limits` says what each cgroup gets, and `usage_watch` guards the sum of all."""
