"""What mmbatch knows about torch."""

from mmbatch.hosts.host import Host

HOST = Host('torch', dataset_wrappers='Subset', concat_datasets='ConcatDataset')
