"""The core of the agent. It decides; `ports` lists what it asks of the machine."""
