"""Disk limits: `quota_watch` guards each task's request, and `pressure` the whole disk. `manager` runs both."""
