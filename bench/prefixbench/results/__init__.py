"""The run folder: its typed lines, and how they are written and read."""
