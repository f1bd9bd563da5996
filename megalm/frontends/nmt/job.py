"""One job of pretrain_nmt. Unlike the parser, it needs torch."""

import logging
from collections.abc import Callable
from pathlib import Path

from data_utils.readers import read_text_file
from megalm.config import config_from_dict
from megalm.errors import EXIT_FINISHED, EXIT_INTERRUPTED
from megalm.frontends._flags import Flags
from megalm.frontends.nmt._lists import items
from megalm.frontends.nmt._log import NmtLog
from megalm.frontends.nmt._translate import translate
from megalm.run import train, tune_allocator
from megalm.world import World

__all__ = ["run_job", "translate"]

_log = logging.getLogger(__name__)

_ADDED_TOKENS = "specially_added_tokens"


def _extra_files(flags: Flags) -> dict[str, str]:
    files = {}
    if entries := items(flags, "supported_languages"):
        files["supported_languages.txt"] = "".join(f"{entry.replace('-', ' ')}\n" for entry in entries)
    for folder in filter(None, (flags.pretrained_model, flags.tokenizer_name_or_path)):
        if (path := Path(folder, _ADDED_TOKENS).expanduser()).is_file():
            files[_ADDED_TOKENS] = read_text_file(path)
    return files


def run_job(flags: Flags, world: World, set_hang_timeout: Callable[[float], None], started: float) -> int:
    """On every rank."""
    with world.taking_its_time():
        values = world.first(lambda: translate(flags, world.size).model_dump(mode="json", exclude_unset=True))
    for notice in flags.notices:
        _log.warning(notice)
    config = config_from_dict(values)
    set_hang_timeout(config.run.hang_timeout)
    tune_allocator(config, world.device)
    log = NmtLog(config, world.first(lambda: _extra_files(flags)))
    result = train(config, world, callbacks=[log] * (world.rank == 0), started=started, console=False)
    return EXIT_INTERRUPTED if result.status == "interrupted" else EXIT_FINISHED
