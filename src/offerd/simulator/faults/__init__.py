"""The fault simulator: a small cluster of real cores, seeded faults, and checks of the guarantees.

Begin with `run`, which puts one seed's run together. `actors` are the daemons and their users, `injector` makes the
faults, `checks` are what must hold after every step, and `liveness` is what must come true once the faults end.
"""
