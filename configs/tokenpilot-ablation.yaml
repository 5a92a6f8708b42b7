# TokenPilot's parts, batch size and retention signals, and the two workload settings that decide its result.
# It has many arms, so it uses the weightless model: compare tokens, not times.
server: {model: weightless, context: 16384}
workload: {kind: tasks, conversations: 3, tasks: 8, calls: 2, result_tokens: 450, host: per_conversation, seed: 1}
summaries: scripted
ledger: false
strategies:
  - correct
  - &tokenpilot {tokenpilot: {label: tokenpilot, trigger_chars: 700, target_chars: 400}}
cases:
  parts:
    strategies:
      - correct
      - stabilize
      - {reduce+stabilize: {label: reduce+stabilize, trigger_chars: 700, target_chars: 400}}
      - {reduce+stabilize: {label: no_recovery, trigger_chars: 700, target_chars: 400, recovery: false}}
      - *tokenpilot
      - {tokenpilot: {label: values_at_tail, trigger_chars: 700, target_chars: 400, values_at: tail}}
    sweep: {workload.host: [clean, per_conversation, per_request]}
  isolated:
    workload.stream: isolated
  batch:
    sweep: {strategies.batch_turns: [1, 3, 5]}
  signals:
    strategies: [*tokenpilot]
    sweep:
      workload.order: [grouped, mixed]
      strategies.signal: [residual_utility, none, recent_turns, files, tools, category]
  workload:
    sweep: {workload.noise: [0.3, 0.9], workload.need_rate: [0, 0.9]}
