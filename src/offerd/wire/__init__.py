"""Mesos's messages, and the forms that they travel in. Everything here takes and gives bytes."""
