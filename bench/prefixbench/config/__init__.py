"""The sections of a config that the servers and the simulator read."""
