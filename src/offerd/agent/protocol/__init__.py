"""What the agent does on each message from the master. Begin with the table in `messages.py`."""
