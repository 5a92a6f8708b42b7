"""Predicts without a server."""
