# TokenPilot against its baselines, on a host with a clock and ids in its system prompt and on a clean one.
# Sizes are scaled to a context of 8,192 tokens, in which `correct` fits with a tenth to spare.
server: {context: 8192}
workload: {kind: tasks, conversations: 3, tasks: 7, calls: 2, result_tokens: 240, seed: 1}
summaries: scripted
strategies:
  - correct
  - stabilize
  - keep_last_n
  - keep_last_n+stabilize
  - summary
  - summary+stabilize
  - {tokenpilot: {label: tokenpilot, trigger_chars: 700, target_chars: 400}}
sweep:
  workload.host: [clean, per_conversation]
