"""The table that describes one host."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Role = Literal[
    'dataset_wrappers', 'concat_datasets', 'mixing_wrappers', 'mixing_transforms', 'containers',
    'switch_hooks', 'sharding_wrappers', 'batch_resizers', 'smoothing_losses', 'color_transforms',
    'augmentations', 'class_packers', 'aspect_ratio_samplers', 'keypoint_flips', 'box_transforms',
]  # fmt: skip

#: How a transform runs on a lazy image. ``mmbatch.tracing.transforms`` describes each mode.
TraceMode = Literal['loading', 'traced', 'accepts_lazy', 'hsv', 'cached', 'packing', 'container']


@dataclass(frozen=True)
class Scripts:
    """What a host's own ``tools/train.py`` and ``tools/test.py`` do, where the hosts differ.

    Attributes:
        setup: A function that they call first, as ``module:name``.
        loader_defaults: The options that they give a loader whose config lacks them.
        collate_fn: The collate function that they use if a config names none.
        preprocessor_key: A key of the config that is the model's default data preprocessor.
        resumes_load_from: Whether ``--resume`` takes no file, but reads ``load_from``.
        out_item: What ``--out`` gets: pickled predictions, the metrics, or a folder of masks.
        dump_metric: The metric that pickles the predictions.
        draw_switch: The option that turns on ``default_hooks.visualization``.
        show_dir_key: The key of the config that ``--show-dir`` sets.
        interval: The default of ``--interval``. With None, the hook keeps its own.
        wait_time: The default of ``--wait-time``.
        tta_model: The default of ``tta_model``. If there is one, the default of ``tta_pipeline``
            is the test pipeline with a flip.
        tta_packing: The options that the last transform of that pipeline needs.
    """

    setup: str = ''
    loader_defaults: Mapping[str, object] = field(default_factory=dict)
    collate_fn: str = ''
    preprocessor_key: str = ''
    resumes_load_from: bool = False
    out_item: Literal['pred', 'metrics', 'folder'] = 'pred'
    dump_metric: str = 'DumpResults'
    draw_switch: str = ''
    show_dir_key: str = 'default_hooks.visualization.out_dir'
    interval: int | None = None
    wait_time: float = 2
    tta_model: Mapping[str, object] = field(default_factory=dict)
    tta_packing: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Host:
    """The names of one package's classes and fields, by what they do.

    A string may hold several names, with spaces between.

    Attributes:
        package: The name under which the package is imported.
        dataset_wrappers: Datasets that wrap another one, in their ``dataset`` attribute.
        concat_datasets: Datasets that join the sources in their ``datasets`` attribute.
        mixing_wrappers: Dataset wrappers that run a list of transforms, and fetch the extra
            samples (the partners) that Mosaic or MixUp needs.
        partner_method: The method by which a mixing wrapper asks a transform for the indices of
            its partners.
        mixing_transforms: Transforms that fetch their own partners from ``results['dataset']``.
        containers: Transforms that only choose which of their ``transforms`` run.
        color_transforms: Transforms that change pixel values but move no pixel.
        augmentations: Other random transforms that a pipeline can do without.
        deterministic_options: For each random transform that a pipeline needs, the options that
            turn its randomness off.
        keep_empty_options: For each transform that rejects a sample with no object left, the
            options that make it keep the sample.
        keypoint_flips: Transforms that mirror keypoints, and so need their flip pairs.
        pose_modes: The transforms that occur only in 'topdown' or only in 'bottomup' pipelines.
        box_transforms: Transforms that occur only in a detector's pipeline.
        class_packers: The transforms that end a classifier's pipeline.
        no_repeat_options: The dataset options that repeat samples, each with the value that
            turns the repetition off.
        switch_hooks: Hooks that change the data at the start of an epoch.
        aspect_ratio_samplers: Batch samplers that only group images of similar shape.
        batch_resizers: Batch augments that choose a size of their own.
        smoothing_losses: Losses that smooth their labels by ``label_smooth_val``.
        sharding_wrappers: A trainer's classes that split a sampler's output among the ranks.
        fields: The fields of a sample that follow the image's geometry, by their kind. Maps of
            ``classes`` have a value that the loss ignores, and ``heatmaps`` may be blended.
            ``encoded`` targets hold array positions or grid offsets for one input size.
            ``cropped`` ones use the coordinates of a crop. ``unread`` ones use the file's
            coordinates until a later transform loads them.
        trace_modes: The transforms that can run on lazy images, by their ``TraceMode``.
        replaceable_modules: The data preprocessor and the batch resize that
            ``mmbatch.engine.launch.swaps`` replaces with mmbatch's class of the same name.
        labels: The fields of a data list that hold labels, for the dataset's fingerprint.
        classifier: The base class of the models that use ``preprocessor`` by default.
        preprocessor: The data preprocessor of such a model, if its config names none.
        scripts: The defaults and options of the host's own scripts.
        stateful_attributes: For each hook or module that keeps state outside its ``state_dict``,
            the attributes that hold this state.
        temporary_attributes: Attributes of modules that every training step overwrites, so that
            a checkpoint doesn't need them.
    """

    package: str
    dataset_wrappers: str = ''
    concat_datasets: str = ''
    mixing_wrappers: str = ''
    partner_method: str = ''
    mixing_transforms: str = ''
    containers: str = ''
    color_transforms: str = ''
    augmentations: str = ''
    deterministic_options: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    keep_empty_options: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    keypoint_flips: str = ''
    pose_modes: Mapping[str, str] = field(default_factory=dict)
    box_transforms: str = ''
    class_packers: str = ''
    no_repeat_options: Mapping[str, object] = field(default_factory=dict)
    switch_hooks: str = ''
    aspect_ratio_samplers: str = ''
    batch_resizers: str = ''
    smoothing_losses: str = ''
    sharding_wrappers: str = ''
    fields: Mapping[str, str] = field(default_factory=dict)
    trace_modes: Mapping[TraceMode, str] = field(default_factory=dict)
    replaceable_modules: str = ''
    labels: str = ''
    classifier: str = ''
    preprocessor: str = ''
    scripts: Scripts = field(default_factory=Scripts)
    stateful_attributes: Mapping[str, str] = field(default_factory=dict)
    temporary_attributes: str = ''
