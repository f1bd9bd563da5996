"""Model-parallel pretraining in which the parallel layout never changes the run."""

__version__ = "0.1.0"
