"""Semantic segmentation: `train.py`, `test.py` and their parts."""
