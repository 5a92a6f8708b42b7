"""Ollama. It can only be attached to."""
