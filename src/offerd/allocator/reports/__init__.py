"""Questions about the allocator's state, which make no offer.

`why.py` explains a wait, `outlook.py` says when it should end, and `reasons.py` words the explanation. `views.py` has
the figures for endpoints and metrics. `audit.py` recounts every running sum.
"""
