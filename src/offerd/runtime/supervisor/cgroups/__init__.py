"""Cgroups v1 and v2: `layout` chooses where an agent's cgroups lie, and `task_cgroups` makes and limits each task's."""
