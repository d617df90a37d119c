"""What happens before a task runs: its URIs are fetched, and its image is pulled and started.

This is a short-lived process under the supervisor, so a kill ends it at any point, and the agent may restart meanwhile.
It leaves nothing outside its scratch directory, the sandbox and the two caches.
"""
