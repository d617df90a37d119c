"""The operator client. Begin with `operator`, the public class, which inherits from `listings`, `role_settings`,
`maintenance` and `users`, and loads `reservations` and `event_stream` on first use.

`lookup` finds things by name. Apache Mesos serves no listings, so `mesos_listings` makes them from its whole state,
which `state_records` converts.
"""
