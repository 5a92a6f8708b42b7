# The six modes, TokenPilot and warm compaction on plain, window and recurrent models: which advice changes?
# Replies have reasoning. One template keeps it, and the other drops it at each new user message.
# The models are weightless, so only the token counts mean anything.
server: {context: 8192}
workload: {kind: tasks, conversations: 2, tasks: 5, calls: 2, result_tokens: 240, reasoning_tokens: 60, system_tokens: 600, seed: 1}
summaries: scripted
strategies:
  - correct
  - dynamic_system
  - shuffled_tools
  - dynamic_profile
  - sliding_window
  - text_format
  - {tokenpilot: {label: tokenpilot, trigger_chars: 700, target_chars: 400}}
  - {warm_compaction: {label: warm_compaction, threshold: 0.5, tail_tokens: 1000}}
cases:
  kept: {server.chat_template: chatml-tools}
  dropped: {server.chat_template: chatml-drops-reasoning}
sweep:
  server.model: [weightless, weightless-window, weightless-recurrent]
