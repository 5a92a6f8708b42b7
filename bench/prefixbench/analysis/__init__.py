"""Frames, statistics and verdicts, as data."""
