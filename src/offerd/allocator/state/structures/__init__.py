"""Data structures that know nothing of offers. `vectors.py` is the one that the whole allocator computes with."""
