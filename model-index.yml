# mim knows an OpenMMLab package by this file. mmbatch publishes no trained models to list.
Import: []
