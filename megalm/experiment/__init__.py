"""Whole experiments from Jsonnet files: train, predict, analyse and tune. See docs/experiments.md."""

from megalm.experiment._analyzers import Analyzer
from megalm.experiment._callbacks import Callback
from megalm.experiment._data import DataLoaderFactory
from megalm.experiment._loaded import LoadedTrainer
from megalm.experiment._model import Model
from megalm.experiment._processors import DataInstanceProcessor
from megalm.experiment._registry import Lazy, Registrable
from megalm.experiment._runtime import Experiment
from megalm.experiment._search import HPSearchSpace
from megalm.experiment._tokenizers import Tokenizer

# These only register their classes.
from megalm.experiment import _hugging_face, _own_models  # noqa: F401  # isort: skip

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
