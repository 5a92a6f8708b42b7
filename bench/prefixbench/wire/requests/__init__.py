"""Turns a Responses or Messages request body into the chat request that a server makes of it."""
