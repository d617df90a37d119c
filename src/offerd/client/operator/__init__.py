"""The operator client. Begin with `operator`, which is the public class, and `listings`, which is its base.

`quotas`, `reservations`, `maintenance` and `event_stream` carry out its longer methods, and `records` has their
results. `lookup` finds things by name. Apache Mesos serves no listings, so `mesos_listings` makes them from its whole
state, which `state_records` converts.
"""
