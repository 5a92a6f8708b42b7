# The published size: 65 exchanges of about 105,000 tokens in all, compacted once before the last one.
# For real times and summaries on a GPU: --model MODEL --set summaries=real --set workload.conversations=10
server: {model: weightless, context: 131072}
workload: {kind: recall, conversations: 1, turns: 66, turn_tokens: 1560, seed: 1}
summaries: scripted
summary_tokens: 850
strategies:
  - {warm_compaction: {label: warm_compaction, threshold: 1, at_turns: [65]}}
  - {cold_compaction: {label: cold_compaction, threshold: 1, at_turns: [65], tail_tokens: 12000, tail_messages: 1}}
  - {lcm_compaction: {label: lcm_compaction, threshold: 1, at_turns: [65]}}
