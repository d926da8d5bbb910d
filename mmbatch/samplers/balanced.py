"""Classes by balance."""

from collections.abc import Sized

from mmbatch.datasets.labels import find_labels
from mmbatch.errors import check_flag, check_number
from mmbatch.plan.classes import Classes, parse_balance
from mmbatch.plan.layout import Layout
from mmbatch.plan.schedule import Schedule, parse_schedule
from mmbatch.plan.shares import Shares
from mmbatch.registry import DATA_SAMPLERS
from mmbatch.samplers.indices import IndexSampler, banded_ratios, checked_layout


@DATA_SAMPLERS.register_module()
class DistributedBalancedSampler(IndexSampler):
    """Gives each class its share of every epoch, over the whole dataset.

    Args:
        dataset: Any dataset with a length. Its parts, if it has any, count as one source.
        num_replicas: The number of ranks. None takes the process group's.
        rank: This rank. None takes the process group's.
        batch_size: One rank's batch size. None takes the loader's or, in a plain ``DataLoader``,
            the number of classes.
        balance: A class is drawn in proportion to count ** (1 - balance): 0 is the natural mix and
            1 equal classes. ``'repeat_factor'`` is LVIS sampling. Takes ``{epoch: value}`` too.
        labels: A label or a list of labels for each sample, or the data list's field that has them.
        shuffle: If False, classes take turns and each is walked in order.
        repeat_threshold: The fraction of images below which a class is repeated.
        group_by_aspect: Puts like shapes into a batch, which then needs less padding.
        aspect_ratios: Each sample's width / height, in place of the dataset's fields.
        epoch_size: The samples in an epoch, over all ranks. None is the dataset's length.
        seed: None takes the Runner's, or else fresh entropy shared by the ranks.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        *,
        batch_size: int | None = None,
        balance: object = 1.0,
        labels: object = None,
        shuffle: bool = True,
        repeat_threshold: float = 0.001,
        group_by_aspect: bool = False,
        aspect_ratios: object = None,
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
        ratios = banded_ratios(dataset, group_by_aspect, aspect_ratios)
        super().__init__(
            dataset, shares, batch_size, True, epoch_size, seed, num_replicas, rank, ratios
        )
