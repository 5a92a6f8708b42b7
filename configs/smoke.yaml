# A quick check that everything is installed and works. Its times mean nothing.
server: {model: weightless}
workload: {kind: react, conversations: 3, turns: 4, seed: 1}
strategies: [correct, dynamic_system]
