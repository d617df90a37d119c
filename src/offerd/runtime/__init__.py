"""What an agent does to its machine: processes, sandboxes, volumes, and finding out what it has."""
