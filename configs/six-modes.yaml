# The six modes of the KV cache demo, each changing one thing about an append-only agent.
# For the demo's own layout, with the task last, add: --set strategies.layout=demo
workload: {kind: react, conversations: 3, turns: 7, result_tokens: 90, seed: 1}
strategies:
  - correct
  - dynamic_system
  - shuffled_tools
  - dynamic_profile
  - sliding_window
  - text_format
on_accelerator:
  workload.conversations: 8
  workload.turns: 16
  workload.result_tokens: 600
