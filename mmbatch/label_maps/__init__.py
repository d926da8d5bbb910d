"""Stores and reads label maps: a teacher's class scores for each cell of a grid over an image.

``store`` handles the current format 2. ``files`` reads format 1 and the published maps.
"""
