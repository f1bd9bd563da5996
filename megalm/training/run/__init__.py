"""`megalm train`: from a config to a task, a backend and callbacks, and through the loop. See docs/training.md."""

from megalm.training.builder import RunResult
from megalm.training.run.auto_layout import with_chosen_layout
from megalm.training.run.build import build_backend, build_model
from megalm.training.run.fewer_ranks import usable_ranks
from megalm.training.run.freezing import check_trained_stages, frozen_names
from megalm.training.run.job import check_run, preview, set_up_afresh, train, with_whole_shape
from megalm.training.run.layout import check_split, fit_layout
from megalm.training.run.notices import unused_layout_settings
from megalm.training.run.phases import config_of_phase
from megalm.training.run.process import process_groups, tune_allocator
