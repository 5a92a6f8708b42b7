# What `make bench` runs. Times take long and are noisy, so it times a few short conversations on a real model.
# Token counts are exact and do not depend on weights, so it counts longer ones on the weightless model.
summaries: scripted # the CPU's default model is too weak to summarise
summary_tokens: 60
cases:
  react:
    workload: {kind: react, conversations: 4, turns: 4, result_tokens: 30, seed: 1}
    strategies: [correct, dynamic_system, shuffled_tools, dynamic_profile, text_format]
  longer: # a window of six messages drops nothing before the fifth turn
    workload: {kind: react, conversations: 3, turns: 7, result_tokens: 30, seed: 1}
    strategies: [correct, sliding_window]
  tasks:
    server.model: weightless
    workload: {kind: tasks, conversations: 4, tasks: 4, calls: 1, result_tokens: 330, host: per_conversation, seed: 1}
    strategies:
      - correct
      - {tokenpilot: {label: tokenpilot, trigger_chars: 700, target_chars: 400}}
      - {warm_compaction: {label: warm_compaction, threshold: 0.25, tail_tokens: 500}}
on_accelerator:
  summaries: real
  cases:
    react:
      workload: {kind: react, conversations: 8, turns: 16, result_tokens: 600, seed: 1}
      strategies: [correct, dynamic_system, shuffled_tools, dynamic_profile, sliding_window, text_format]
    tasks:
      workload: {kind: tasks, conversations: 8, tasks: 10, result_tokens: 1000, host: per_conversation, seed: 1}
      strategies: [correct, tokenpilot, warm_compaction]
