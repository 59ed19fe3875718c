"""The parts of `gluon-mp classify`."""
