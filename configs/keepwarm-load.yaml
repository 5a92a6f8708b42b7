# What background work costs when conversations compete: keepwarm with and without its prewarm, as load grows.
server: {context: 4096}
workload: {kind: tasks, conversations: 16, tasks: 5, calls: 1, result_tokens: 290, seed: 404}
summaries: scripted
load: {pause_s: 10, pin_slots: true}
repeats: 3
ledger: false
strategies:
  - {reduce+idle_compaction+log_values+repair: &options {threshold: 0.5, tail_tokens: 500, trigger_chars: 700, target_chars: 400, label: without_prewarm}}
  - {keepwarm: {<<: *options, label: keepwarm}}
sweep:
  load.concurrency: [1, 4, 8, 16]
