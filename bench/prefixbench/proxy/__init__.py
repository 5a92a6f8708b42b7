"""Loopback proxies that stand between an agent and its server."""
