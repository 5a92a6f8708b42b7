# keepwarm against the other strategies that keep to a budget of 2,048 tokens, with a pause of 5 s before each turn.
# Each rival gets prewarm too, where that can help it. tokenpilot keeps to no budget, and is here for comparison.
server: {context: 8192}
workload: {kind: tasks, conversations: 3, tasks: 5, calls: 1, result_tokens: 330, seed: 606}
summaries: scripted
load: {pause_s: 5}
strategies:
  - {keep_last_n+prewarm: {label: keep_last_n+prewarm, threshold: 0.25}}
  - {summary+prewarm: {label: summary+prewarm, threshold: 0.25}}
  - {warm_compaction: {label: warm_compaction, threshold: 0.25, tail_tokens: 500}}
  - {keepwarm: {label: keepwarm, threshold: 0.25, tail_tokens: 500, trigger_chars: 700, target_chars: 400}}
  - {tokenpilot+prewarm: {label: tokenpilot+prewarm, trigger_chars: 700, target_chars: 400}}
