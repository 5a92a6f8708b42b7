# Five conversations take turns on two replicas behind a real router.
server: {model: weightless, replicas: 2, router: vllm-router, context: 4096}
workload: {kind: react, conversations: 5, turns: 8, result_tokens: 200, seed: 1}
strategies: [correct]
load: {concurrency: 5, one_at_a_time: true}
repeats: 3
sweep:
  server.routing: [round_robin, sticky, cache_aware]
