"""From the core's `ProcessSpec` to the `LaunchPlan` that the supervisor runs. Begin with `planner`."""
