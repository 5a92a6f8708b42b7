"""All that differs between inference servers. An engine is a folder with a file for each of its parts.

- `facts.py` holds `FACTS`, which is plain data. It is the only part that an engine must have.
- `launching.py` holds `LAUNCHER`, which installs and starts the server.
- `speaking.py` holds `SPEAKER`, which sends requests and reads what only this server reports.
- `modelling.py` holds `MODELLER`, which builds a model of the server's cache.

`facts.facts_of` and the functions of `parts.py` find a part by the engine's name, and import it only then.
"""
