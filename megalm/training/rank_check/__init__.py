"""Finding ranks that compute wrongly or slowly, by having all replicas repeat one micro-batch."""

from megalm.training.rank_check.callback import BadRanks, RankCheck, RankHistory
from megalm.training.rank_check.rehearsal import Rehearsal
