"""The agent's records, their lifecycles and bounds, and how they are stored. Begin with `agent.py`."""
