"""What slows a step. A rule is one function, which returns a finding or None."""

from raysearch.traces.rules import device, host, ranks

FOR_ONE_RANK = (
    host.operator_compilation,
    host.stream_synchronization,
    host.slow_allocation,
    host.slow_data_loader,
    host.garbage_collection,
    host.host_bound,
    device.sync_batch_norm,
    device.unfused_optimizer,
    device.fusable_operators,
    device.frequency_drop,
    device.ai_cpu_fallback,
)
ACROSS_RANKS = (ranks.unbalanced_stages, ranks.slow_rank, ranks.slow_link)
