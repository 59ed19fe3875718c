"""The parts of `gluon-mp segment`."""
