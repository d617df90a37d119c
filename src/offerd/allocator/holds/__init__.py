"""Holds keep freed resources for a waiting gang or large slot, so that small tasks do not starve it.

The rest of the allocator knows holds only through the public methods of `Holds` in `manager.py`, the field
`Agent.held_for`, and the methods of `HoldTable` in `state/holds.py`. `agent_choice.py` picks the agents.
"""
