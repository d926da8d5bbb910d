"""The table for accelerate."""

from mmbatch.hosts.host import Host

HOST = Host(
    'accelerate', sharding_wrappers='BatchSamplerShard DataLoaderDispatcher SkipBatchSampler'
)
