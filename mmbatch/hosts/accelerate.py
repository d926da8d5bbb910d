"""What mmbatch knows about accelerate."""

from mmbatch.hosts.host import Host

HOST = Host(
    'accelerate', sharding_wrappers='BatchSamplerShard DataLoaderDispatcher SkipBatchSampler'
)
