"""The commands for agents: `listing` is `offerd agents`, and `drain` and `lifecycle` take them out of service."""
