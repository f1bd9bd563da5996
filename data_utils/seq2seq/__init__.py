"""From monolingual and parallel text to noised examples and batches. See docs/translation.md."""

# ruff: noqa: F401
from data_utils.seq2seq.batches import Batching, BatchPlan, PlannedBatch
from data_utils.seq2seq.corpora import LineOptions, open_mono, open_parallel
from data_utils.seq2seq.examples import Example, ExampleMaker
from data_utils.seq2seq.layouts import RESERVED, TokenLayout
from data_utils.seq2seq.lines import Lines
from data_utils.seq2seq.noise import Noise
from data_utils.seq2seq.pairing import pair_files
from data_utils.seq2seq.progress import Progress
