"""A reader for each format of labels. All of them return ``Annotations``."""
