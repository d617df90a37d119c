"""One run of a load under a policy. Begin with `engine`.

It hands each job to its workload's framework, which keeps it in `queues` and gets resources either by requests
(`request_framework`) or from plain offers (`offer_framework`). `cluster` holds the allocator and the running tasks.
"""
