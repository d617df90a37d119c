"""What the master does as frameworks subscribe, fail over, disconnect and are removed.

The states are in `state.lifecycle`. Begin with `subscribe` in `subscription`.
"""
