"""One job of pretrain_gpt2. Unlike the parser, it needs torch."""

from pathlib import Path

from megalm.config import Config
from megalm.frontends.flags import Flags
from megalm.frontends.job import begin_job
from megalm.frontends.pretrain_gpt2.data import train_missing_tokenizer
from megalm.frontends.pretrain_gpt2.log import MegatronLog, print_validation
from megalm.frontends.pretrain_gpt2.samples import write_samples
from megalm.frontends.pretrain_gpt2.translate import translate
from megalm.runtime.errors import EXIT_FINISHED, EXIT_INTERRUPTED
from megalm.runtime.launch import SetHangTimeout
from megalm.runtime.world import World
from megalm.training.run import train

__all__ = ["generates", "prepared_config", "run_job", "translate"]


def generates(flags: Flags) -> bool:
    return bool(flags.load) and not (flags.train_data or flags.test_data or flags.use_npy_data_loader)


def prepared_config(flags: Flags, ranks: int) -> Config:
    config = translate(flags, ranks)
    train_missing_tokenizer(flags, config.data)
    return config


def run_job(flags: Flags, world: World, set_hang_timeout: SetHangTimeout, started: float) -> int:
    """On every rank."""
    if generates(flags):
        with world.taking_its_time():
            write_samples(flags, world)
        return EXIT_FINISHED
    config = begin_job(flags, world, prepared_config, set_hang_timeout)
    folder = Path(config.run.dir)
    log = MegatronLog(
        folder, Path(flags.summary_dir, "runs", folder.name).expanduser(), config.train.eval_every
    )
    result = train(config, world, callbacks=[log] * (world.rank == 0), started=started, console=False)
    if world.rank == 0 and not config.data.train:
        print_validation("the end of training for test data", result.metrics["test_loss"])
    return EXIT_INTERRUPTED if result.status == "interrupted" else EXIT_FINISHED
