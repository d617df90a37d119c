"""The commands that decide how roles share the cluster. `reserve` and `unreserve` are in `reservations`."""
