"""Offers, and frameworks' answers to them.

`sending` carries out what the allocator decides. An ACCEPT or a DECLINE begins in `accept`.
"""
