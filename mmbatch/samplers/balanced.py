"""``DistributedBalancedSampler``, which draws rare classes more often."""

from collections.abc import Sized

from mmbatch.datasets.labels import find_labels
from mmbatch.errors import check_flag, check_number
from mmbatch.plan.classes import Classes, parse_balance
from mmbatch.plan.layout import Layout
from mmbatch.plan.schedule import Schedule, parse_schedule
from mmbatch.plan.shares import Shares
from mmbatch.registry import DATA_SAMPLERS
from mmbatch.samplers.index_sampler import (
    AspectRatios,
    Balance,
    IndexSampler,
    Labels,
    Scheduled,
    checked_layout,
    quantized_ratios,
)


@DATA_SAMPLERS.register_module()
class DistributedBalancedSampler(IndexSampler):
    """Sampler that draws rare classes more often, so that each class gets its share of an epoch.

    Within a class, no sample is drawn again until all the others have been drawn. Every rank
    computes the same plan from the seed, so no communication is needed.

    Args:
        dataset: Any dataset with a length. Concatenated datasets count as one.
        num_replicas: The number of ranks. None takes the process group's. Default: ``None``.
        rank: This process's rank. None takes the process group's. Default: ``None``.
        batch_size: One rank's batch size. None takes the loader's or, in a plain ``DataLoader``,
            the number of classes. Default: ``None``.
        balance: A class is drawn in proportion to count ** (1 - balance). So 0 keeps the natural
            frequencies, and 1 makes all classes equal. ``'repeat_factor'`` is the sampling of LVIS
            (Gupta et al. 2019). It also takes a schedule, ``{epoch: value}``. Default: ``1.0``.
        labels: A label or a list of labels for each sample, or the name of the data list's field
            that holds them. None reads the dataset's own labels. Default: ``None``.
        shuffle: If False, the classes take turns and each is read in order. Default: ``True``.
        repeat_threshold: With ``balance='repeat_factor'``, a class is repeated if it is in less
            than this fraction of the images. Default: ``0.001``.
        group_by_aspect: Whether to put images of similar shape into one batch, which then needs
            less padding. Default: ``False``.
        aspect_ratios: Each sample's width / height, for ``group_by_aspect``. None reads the
            dataset's annotations. Default: ``None``.
        epoch_size: The number of samples in an epoch, over all ranks. None is the dataset's
            length. Default: ``None``.
        seed: The seed of the order. None takes the Runner's seed or that of Lightning's
            ``seed_everything``, or else a random one that all ranks share. Default: ``None``.

    Example:
        >>> import mmbatch
        >>> labels = [0] * 90 + [1] * 10
        >>> sampler = mmbatch.DistributedBalancedSampler(range(100), labels=labels, seed=0)
        >>> sum(labels[index] for index in sampler)
        50
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        *,
        batch_size: int | None = None,
        balance: Scheduled[Balance] = 1.0,
        labels: Labels | None = None,
        shuffle: bool = True,
        repeat_threshold: float = 0.001,
        group_by_aspect: bool = False,
        aspect_ratios: AspectRatios | None = None,
        epoch_size: int | None = None,
        seed: int | None = None,
    ) -> None:
        layout = Layout([checked_layout(dataset).total])
        balances = parse_schedule('balance', balance, parse_balance)
        classes = Classes(find_labels(dataset, labels))
        self.num_classes = self.default_batch_size = len(classes.sizes)
        shares = Shares(
            layout,
            Schedule((0,), ((1.0,),)),
            balances,
            {0: classes} if any(balances.values) else {},
            check_number('repeat_threshold', repeat_threshold, 0, 1),
            check_flag('shuffle', shuffle),
        )
        ratios = quantized_ratios(dataset, group_by_aspect, aspect_ratios)
        super().__init__(
            dataset, shares, batch_size, True, epoch_size, seed, num_replicas, rank, ratios
        )
