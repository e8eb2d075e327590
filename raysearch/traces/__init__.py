"""Profiler output: one model of its events, what slows a step, and the measurements that it holds."""
