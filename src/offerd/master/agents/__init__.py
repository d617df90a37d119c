"""What the master does as agents join, leave, return, and are taken out of service.

The states are in `state.lifecycle`. Begin with `registration` for an agent that joins or returns, and with `removal`
for one that goes away.
"""
