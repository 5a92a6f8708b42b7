# Four conversations with a long shared system prompt take turns on four llama.cpp slots.
# Left to choose, the server sends them all to one slot, where they overwrite each other.
server: {engine: llamacpp, slots: 4, context: 4096}
workload: {kind: react, conversations: 4, turns: 5, system_tokens: 600, result_tokens: 70, seed: 1}
strategies: [correct]
load: {concurrency: 4, one_at_a_time: true}
repeats: 3
sweep:
  load.pin_slots: [false, true]
  server.host_cache_mib: [0, 8192]
