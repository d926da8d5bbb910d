"""A batch of one source's samples, as the run's pipeline gives them."""

import copy
from collections.abc import Iterator, Sized

from mmengine.config import Config

from mmbatch.datasets.source_names import find_source
from mmbatch.datasets.wrappers import sources_of
from mmbatch.report.dry_run import configured_seed
from mmbatch.report.step import RankBatch, each_batch_at
from mmbatch.samplers.multi_source import MultiSourceSampler

SAMPLES = 16


def batch_of_source(cfg: Config, source: str) -> Iterator[RankBatch]:
    """The first batch of a run that draws from ``source`` alone, for its partners too."""

    def only(dataset: Sized, seed: int | None) -> MultiSourceSampler:
        wanted, sources = find_source(dataset, source), sources_of(dataset)
        ratio = [int(number == wanted) for number in range(len(sources))]
        return MultiSourceSampler(dataset, SAMPLES, ratio, seed=seed)

    cfg = copy.deepcopy(cfg)
    if loader := cfg.get('train_dataloader'):
        loader.sampler, loader.batch_size = {'type': only}, SAMPLES
        batches = loader.get('batch_sampler') or {}
        if 'MultiScaleSampler' not in str(batches.get('type')):
            loader.batch_sampler = None
    cfg.randomness = {'seed': configured_seed(cfg) or 0}
    return each_batch_at(cfg, 1, 1, None, 0)
