"""Where in its training data a call of `Trainer.train` starts: at the beginning, or where load_dir stopped."""

import logging
import math
import secrets
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

import mpu
from megalm.checkpoint import Checkpoint
from megalm.frontends.modules import DatasetFeed, Feed, LoaderFeed, default_workers
from megalm.frontends.trainer.arguments import Arguments
from megalm.runtime.errors import UserError
from megalm.runtime.world import World

_log = logging.getLogger(__name__)


class Position(NamedTuple):
    """`resumed` is the checkpoint whose place in the data the run goes on from.

    For a DataLoader, `loader_sizes` has the examples in its dataset and in an update. Checkpoints store them, since
    its count of batches changes with the batch size and the number of ranks.
    """

    feed: Feed
    resumed: Checkpoint | None
    loader_sizes: dict[str, int | None] | None


def find_position(
    arguments: Arguments, data: Any, collate: Any, checkpoint: Checkpoint | None, world: World
) -> Position:
    """On data of the same size a run goes on with the global batch that it had, or is refused if it cannot."""
    state = checkpoint.manifest.state if checkpoint else {}
    may_resume = arguments.resume and "trainer" in state
    saved_feed = state["task"] if may_resume else {}
    saved_sizes = (state["trainer"].get("loader") or saved_feed) if may_resume else {}
    seed = world.first(lambda: _data_seed(arguments.seed))
    examples = world.first(lambda: _count_examples(data))
    is_same_data = examples is not None and examples == saved_sizes.get("examples")
    saved_batch = saved_sizes["global_batch"] if is_same_data else 0
    ranks, accumulation = mpu.get_data_parallel_world_size(), arguments.gradient_accumulation_steps

    feed: Feed
    if isinstance(data, DataLoader):
        if ranks > 1 and isinstance(data.sampler, SequentialSampler | RandomSampler) and data.batch_size:
            _log.warning(
                "The training DataLoader has no DistributedSampler, so each rank reads all of its dataset."
            )
        examples_per_pass = (data.batch_size or 0) * ranks  # 0 where a batch sampler decides.
        knows_sizes = "batches" in saved_feed and saved_batch > 0 and examples_per_pass > 0
        keeps_batch = knows_sizes and saved_batch % examples_per_pass == 0
        if keeps_batch:
            _tell_of_kept_batch(saved_batch, examples_per_pass * accumulation)
            accumulation = saved_batch // examples_per_pass
        feed = LoaderFeed(data, accumulation, seed, world)
        loader_sizes = {"examples": examples, "global_batch": examples_per_pass * accumulation}
        goes_on = feed.identity == saved_feed or (
            keeps_batch
            and feed.steps_per_epoch == math.ceil(saved_feed["batches"] / saved_feed["accumulation"])
        )
        if saved_sizes.get("examples") is None:  # Only the count of batches is known.
            is_same_data = saved_feed.get("batches") == feed.identity["batches"]
    else:
        batch = arguments.batch_size * accumulation * ranks
        if is_same_data and "seed" in saved_feed:
            _tell_of_kept_batch(saved_batch, batch)
            batch, seed = saved_batch, saved_feed["seed"]
        workers = default_workers(world.device) if arguments.num_workers is None else arguments.num_workers
        feed = DatasetFeed(data, collate, batch, arguments.batch_size, seed, workers)
        loader_sizes, goes_on = None, feed.identity == saved_feed

    if checkpoint is None or goes_on:
        return Position(feed, checkpoint, loader_sizes)
    if is_same_data:
        raise UserError(
            f"{checkpoint.path} was trained on {_describe(saved_feed)}, and train_dataset is now "
            f"{_describe(feed.identity)}, so its place in the data cannot be found. Restore that, or set "
            "resume=False to start a new run from its weights."
        )
    _log.info("The run of %s is not resumed, so all %d epoch(s) follow.", checkpoint.path, arguments.epochs)
    return Position(feed, None, loader_sizes)


def _data_seed(seed: int | None) -> int:
    return int(seed) if seed is not None and seed > 0 else secrets.randbits(32)


def _count_examples(data: Any) -> int | None:
    dataset = data.dataset if isinstance(data, DataLoader) else data
    return len(dataset) if isinstance(dataset, Sized) else None


def _tell_of_kept_batch(saved: int, asked: int) -> None:
    if saved != asked:
        _log.warning("The run keeps its global batch of %d, where these arguments give %d.", saved, asked)


def _describe(identity: Mapping[str, int]) -> str:
    if "batches" in identity:
        accumulation = identity["accumulation"]
        return (
            f"a DataLoader of {identity['batches']} batches with gradient_accumulation_steps={accumulation}"
        )
    return f"a dataset of {identity['examples']} examples"
