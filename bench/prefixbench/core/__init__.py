"""What every other part shares: messages, requests, tokens, and the differences between two requests."""
