"""The public classes of the experiment front end. See docs/experiments.md."""

from megalm.frontends.experiment.analyzers import Analyzer
from megalm.frontends.experiment.callbacks import Callback
from megalm.frontends.experiment.data import DataLoaderFactory
from megalm.frontends.experiment.loaded import LoadedTrainer
from megalm.frontends.experiment.model import Model
from megalm.frontends.experiment.processors import DataInstanceProcessor
from megalm.frontends.experiment.registry import Lazy, Registrable
from megalm.frontends.experiment.runtime import Experiment
from megalm.frontends.experiment.search import HPSearchSpace
from megalm.frontends.experiment.tokenizers import Tokenizer

__all__ = [
    "Analyzer",
    "Callback",
    "DataInstanceProcessor",
    "DataLoaderFactory",
    "Experiment",
    "HPSearchSpace",
    "Lazy",
    "LoadedTrainer",
    "Model",
    "Registrable",
    "Tokenizer",
]
