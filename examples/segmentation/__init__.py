"""Semantic segmentation: `train.py` is `gluon-mp segment`, and `test.py` scores its runs."""
