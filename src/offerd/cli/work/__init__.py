"""The commands that run and inspect tasks and frameworks. `teardown` is in `frameworks`."""
