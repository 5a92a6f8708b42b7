# Warm compaction against its rivals and controls. All compact at the same size, keep a tail of the same
# size and write summaries of the same length, so that only the cache differs.
server: {context: 8192}
workload: {kind: recall, conversations: 3, turns: 14, turn_tokens: 350, seed: 1}
summaries: scripted
strategies:
  - correct
  - {warm_compaction: {label: warm_compaction, threshold: 0.5, tail_tokens: 1000}}
  - {warm_bypassed: {label: warm_bypassed, threshold: 0.5, tail_tokens: 1000}}
  - {warm_wrong_slot: {label: warm_wrong_slot, threshold: 0.5, tail_tokens: 1000}} # llama.cpp only
  - {cold_compaction: {label: cold_compaction, threshold: 0.5, tail_tokens: 1000, tail_messages: 1}}
  - {lcm_compaction: {label: lcm_compaction, threshold: 0.5, tail_tokens: 1000, tail_messages: 1}}
on_accelerator:
  summaries: real
  ask_facts: true
