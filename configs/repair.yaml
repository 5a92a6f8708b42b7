# What repair saves of the three modes that break the prefix and forget nothing, with TokenPilot beside it.
# The workload is that of six-modes.
workload: {kind: react, conversations: 3, turns: 7, result_tokens: 90, seed: 1}
strategies:
  - correct
  - dynamic_system
  - dynamic_system+repair
  - dynamic_system+tokenpilot
  - shuffled_tools
  - shuffled_tools+repair
  - shuffled_tools+tokenpilot
  - dynamic_profile
  - dynamic_profile+repair
  - dynamic_profile+tokenpilot
on_accelerator:
  workload.conversations: 8
  workload.turns: 16
  workload.result_tokens: 600
