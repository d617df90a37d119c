"""A framework's scheduler. Begin with `scheduler`, which is the public class and hands each event to a part.

`subscription` keeps the connection to the master. `matcher` asks for offers and answers them for the jobs in `queues`.
`offer_loops` passes other offers through `inbox` to the user's code, as the classes of `offers`. `tracker` follows
tasks, and `operations` reservations and volumes. `events` is what the user reads besides offers, and `recovery` finds
the tasks of an earlier scheduler. `pace` sizes series of brief tasks, `uploads` keeps jobs' files on the master, and
`waiting` says why tasks wait.
"""
