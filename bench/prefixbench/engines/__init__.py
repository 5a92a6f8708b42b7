"""All that differs between inference servers. An engine is a folder with a file for each of its parts.

- `facts.py` holds `FACTS`, which is plain data. It is the only part that an engine must have.
- `launching.py` holds `LAUNCHER`, which installs and starts the server.
- `speaking.py` holds `SPEAKER`, which sends requests and reads what only this server reports.
- `modelling.py` holds `MODELLER`, which builds a model of the server's cache.
- `scheduling.py` holds `batching`, which gives its limits on running requests.
- `planning.py` holds `PLANNER`, which turns memory into a cache.

A part is found by the engine's name, and imported only then.
"""
