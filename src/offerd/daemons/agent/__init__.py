"""`offerd agent`: the flags, access rules and HTTP edges around the core of the agent.

`main.py` puts the daemon together, and `routes.py` lists its endpoints.
"""
