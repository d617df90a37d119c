"""Lending offers unused guarantees and holds as revocable resources, and takes them back when they are wanted.

The rest of the allocator calls only `Lending`, in `manager.py`. `reclaim.py` chooses which loans to take back.
"""
