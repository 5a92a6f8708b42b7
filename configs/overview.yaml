# What `make bench` runs: the six modes, then TokenPilot and warm compaction beside their baseline.
summaries: scripted # the CPU's default model is too weak to summarise
summary_tokens: 60
cases:
  react:
    workload: {kind: react, conversations: 3, turns: 7, result_tokens: 90, seed: 1}
    strategies: [correct, dynamic_system, shuffled_tools, dynamic_profile, sliding_window, text_format]
  tasks:
    workload: {kind: tasks, conversations: 3, tasks: 4, calls: 1, result_tokens: 330, host: per_conversation, seed: 1}
    strategies:
      - correct
      - {tokenpilot: {label: tokenpilot, trigger_chars: 700, target_chars: 400}}
      - {warm_compaction: {label: warm_compaction, threshold: 0.25, tail_tokens: 500}}
on_accelerator:
  summaries: real
  cases.react.workload: {kind: react, conversations: 8, turns: 16, result_tokens: 600, seed: 1}
  cases.tasks.workload: {kind: tasks, conversations: 8, tasks: 10, result_tokens: 1000, host: per_conversation, seed: 1}
  cases.tasks.strategies: [correct, tokenpilot, warm_compaction]
