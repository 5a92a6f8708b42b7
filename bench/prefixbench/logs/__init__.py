"""Reads other programs' logs of agent conversations."""
