"""The engine. An operation's life is in `admit`, `claim`, `attempt` and `settle`."""
