"""Whole experiments from Jsonnet files: train, predict, analyse and tune. `megalm.experiment` is their public API."""

# Importing these registers their model classes.
from megalm.frontends.experiment import hugging_face, own_models
