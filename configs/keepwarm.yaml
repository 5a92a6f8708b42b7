# keepwarm against the published strategies, by length of pause. Each that has a threshold acts at 2,048 tokens.
# A strategy with no background work does the same at every pause, so it runs once for each host.
server: {context: 8192}
workload: {kind: tasks, conversations: 4, tasks: 5, calls: 1, result_tokens: 330, seed: 303}
summaries: scripted
cases:
  no-pause:
    strategies: &plain
      - {warm_compaction: {label: warm_compaction, threshold: 0.25, tail_tokens: 500}}
      - {tokenpilot: {label: tokenpilot, trigger_chars: 700, target_chars: 400}}
      - {summary: {label: summary, threshold: 0.25}}
      - {keep_last_n: {label: keep_last_n, threshold: 0.25}}
      - &keepwarm {keepwarm: {label: keepwarm, threshold: 0.25, tail_tokens: 500, trigger_chars: 700, target_chars: 400}}
    sweep: {load.pause_s: [0]}
  pauses:
    strategies:
      - {warm_compaction+prewarm: {label: warm_compaction+prewarm, threshold: 0.25, tail_tokens: 500}}
      - {tokenpilot+prewarm: {label: tokenpilot+prewarm, trigger_chars: 700, target_chars: 400}}
      - {summary+prewarm: {label: summary+prewarm, threshold: 0.25}}
      - {keep_last_n+prewarm: {label: keep_last_n+prewarm, threshold: 0.25}}
      - *keepwarm
    sweep: {load.pause_s: [1, 5, 30]}
  volatile:
    workload.host: per_request
    strategies: *plain
    sweep: {load.pause_s: [5]}
