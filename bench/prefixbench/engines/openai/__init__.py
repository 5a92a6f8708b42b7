"""Any other OpenAI-compatible server. It can only be attached to, and the default speaker suits it."""
