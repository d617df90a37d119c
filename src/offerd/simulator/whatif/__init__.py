"""What would happen under this load and this policy: the real allocator, with simulated frameworks.

`scenario` and `live` read the input, `engine` runs it, `results` sums it up, and `page` draws it. See
`docs/guides/what-if.md`.
"""
