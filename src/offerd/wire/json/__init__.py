"""Mesos's JSON mapping: `parsing` reads it, `rendering` writes it, and `pieces` builds large documents in steps."""
