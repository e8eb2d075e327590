"""From a workload and layouts to the work that each stage does, and what that costs."""
