"""`prefixbench check`: tries a server or a chat template with the requests that agents send."""
