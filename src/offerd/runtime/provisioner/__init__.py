"""The provisioner fetches a task's URIs, and pulls and starts its image. Begin with `__main__` and `request`.

It is a short-lived process under the supervisor, so a kill ends it at any point, and the agent may restart meanwhile.
It leaves nothing outside its scratch directory, the sandbox, the fetcher's cache and the image store.
"""
