# Conversations take turns in a cache of limited size: at how many does reuse collapse?
# Each ends at about 1,300 tokens. llama.cpp divides the capacity into slots of one context each; add
# --set load.pin_slots=true there, or it puts conversations that share a system prompt on one slot.
server: {model: weightless, context: 2048}
workload: {kind: react, conversations: 12, turns: 7, result_tokens: 90, seed: 1}
strategies: [correct]
load: {one_at_a_time: true}
sweep:
  server.cache_tokens: [2048, 4096, 8192]
  load.concurrency: [1, 2, 3, 4, 6, 12]
