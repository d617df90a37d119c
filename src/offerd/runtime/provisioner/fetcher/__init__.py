"""The fetcher. Begin with `fetch`, which reads each URI from `sources` and writes it through `archives`."""
