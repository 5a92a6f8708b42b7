# One compaction with a real model's summary and answers. On a CPU it is slow, and the model is too weak to rank
# summaries: it shows which path is taken.
server: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct, quantization: q4_0, context: 3072}
workload: {kind: recall, conversations: 1, turns: 6, turn_tokens: 130, seed: 1}
ask_facts: true
strategies:
  - correct
  - {warm_compaction: {label: warm_compaction, threshold: 1, at_turns: [5], tail_tokens: 300}}
