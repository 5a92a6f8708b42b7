# From which length of pause does background work pay? Each strategy that has a threshold acts at 2,048 tokens.
# On a CPU this takes about an hour, so simulate it, with --fit and a run of the config keepwarm.
server: {context: 8192}
workload: {kind: tasks, conversations: 4, tasks: 5, calls: 1, result_tokens: 330, seed: 606}
summaries: scripted
ledger: false
strategies:
  - {keep_last_n: {label: keep_last_n, threshold: 0.25}}
  - {keep_last_n+prewarm: {label: keep_last_n+prewarm, threshold: 0.25}}
  - {warm_compaction: {label: warm_compaction, threshold: 0.25, tail_tokens: 500}}
  - {tokenpilot: {label: tokenpilot, trigger_chars: 700, target_chars: 400}}
  - {tokenpilot+prewarm: {label: tokenpilot+prewarm, trigger_chars: 700, target_chars: 400}}
  - {keepwarm: {label: keepwarm, threshold: 0.25, tail_tokens: 500, trigger_chars: 700, target_chars: 400}}
cases:
  clean: {workload.host: clean}
  clock: {workload.host: per_request}
sweep: {load.pause_s: [0, 1, 2, 5, 30]}
