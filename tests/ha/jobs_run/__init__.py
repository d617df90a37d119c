"""The jobs framework on real daemons, under faults. The tests run a little of it, and scripts/jobs-fault-run all."""
