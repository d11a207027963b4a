"""Stand-in models: random weights in the published layouts. scripts/standin, tests and benchmarks use them."""
