"""raysearch finds the fastest parallel layout that fits. `raysearch.api` is its public Python interface."""
