"""The life of each process. Begin with `process`, which has the stages, and `table`, which moves processes on."""
