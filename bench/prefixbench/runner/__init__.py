"""Runs an experiment. The core loop is in loop.py."""
