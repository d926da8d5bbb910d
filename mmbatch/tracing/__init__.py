"""Makes a host's training pipeline faster by running its own transforms on lazy images.

This is called the swap. Nothing in the host or in the user's dataset is changed: the loader reads
its samples from a *proxy*, an object that shares the dataset's attributes but has other methods.

Read the modules in this order:

- ``dataset``: ``swapped_dataset`` builds the proxy of a dataset. This is the entry point.
  ``PlannedDataset`` calls it for training data only. It handles a ``BaseDataset`` with a
  ``Compose``, and ``MultiImageMixDataset``.
- ``transforms``: **where a host's transform is swapped.** ``Swapper`` picks a replacement for each
  transform by its ``TraceMode``, which the tables in ``mmbatch.hosts`` give.
- ``tested``: decides whether the code that would run is code that mmbatch was tested with. If it is
  not, as in an edited clone of mmdet, it is left alone. ``source_hash`` hashes one function, and
  ``tested_hashes`` is the generated list.
- ``proxy``: builds proxies.
- ``lazy_ops``: *traces* a function, which has nothing to do with ``torch.jit``. The traced function
  runs the same code, but finds mmbatch's replacements for OpenCV, NumPy and ``deepcopy``.
- ``sample``: converts a sample's image, masks and boxes to their fast forms, and back.
- ``image_loading``, ``packing``, ``results_cache``, ``masks``, ``boxes``: mmbatch's own versions of
  loading and packing, of ``CachedMosaic``'s cache, of ``BitmapMasks`` and of ``HorizontalBoxes``.

To swap another transform, list it in its host's ``trace_modes``, add it to
``tests/tracing/test_same_samples.py``, and run ``python -m tests.tracing.update_tested_hashes``.
"""
