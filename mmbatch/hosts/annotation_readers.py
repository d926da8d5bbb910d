"""What the annotation index must know about how the hosts' datasets read their files."""

#: The classes that define the ``full_init`` of all the others, by their module.
BASE_DATASETS = {
    'mmengine.dataset.base_dataset': 'BaseDataset',
    'mmdet.datasets.base_det_dataset': 'BaseDetDataset',
}
#: The options that name a file which ``full_init`` reads. The index doesn't serve a dataset that
#: has another option ending in ``_file``, such as mmdet's ``proposal_file``.
FILE_OPTIONS = {'ann_file', 'bbox_file', 'headbox_file'}
#: The methods from which all parsing code is reached. pycocotools calls the second one itself.
PARSING_METHODS = ('full_init', 'createIndex')
#: Methods that read other files or folders. They never run for a dataset that the index serves.
SKIPPED_METHODS = 'load_proposals _find_samples'
#: The library class that parses the files of each host.
PARSERS = {'mmdet': 'pycocotools.coco:COCO', 'mmpose': 'xtcocotools.coco:COCO'}
