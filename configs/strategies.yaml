# All strategies at one context budget: each that has a threshold acts at 2,048 tokens, and keeps a tail of 500.
server: {context: 8192}
workload: {kind: tasks, conversations: 4, tasks: 5, calls: 1, result_tokens: 330, host: per_conversation, seed: 202}
load: {pause_s: scripted}
summaries: scripted
strategies:
  - correct
  - text_format
  - sliding_window
  - stabilize
  - {reduce: {label: reduce, trigger_chars: 700, target_chars: 400}}
  - {tokenpilot: {label: tokenpilot, trigger_chars: 700, target_chars: 400}}
  - {keep_last_n: {label: keep_last_n, threshold: 0.25}}
  - {summary: {label: summary, threshold: 0.25}}
  - {warm_compaction: {label: warm_compaction, threshold: 0.25, tail_tokens: 500}}
  - {cold_compaction: {label: cold_compaction, threshold: 0.25, tail_tokens: 500, tail_messages: 1}}
  - {lcm_compaction: {label: lcm_compaction, threshold: 0.25, tail_tokens: 500, tail_messages: 1}}
  - {keepwarm: {label: keepwarm, threshold: 0.25, tail_tokens: 500, trigger_chars: 700, target_chars: 400}}
