"""One job of pretrain_nmt. Unlike the parser, it needs torch."""

from pathlib import Path

from data_utils.readers import read_text_file
from megalm.frontends.flags import Flags
from megalm.frontends.job import begin_job
from megalm.frontends.pretrain_nmt.lists import items
from megalm.frontends.pretrain_nmt.log import NmtLog
from megalm.frontends.pretrain_nmt.translate import translate
from megalm.runtime.errors import EXIT_FINISHED, EXIT_INTERRUPTED
from megalm.runtime.launch import SetHangTimeout
from megalm.runtime.world import World
from megalm.training.run import train

__all__ = ["run_job", "translate"]

_ADDED_TOKENS = "specially_added_tokens"


def _extra_files(flags: Flags) -> dict[str, str]:
    files = {}
    if entries := items(flags, "supported_languages"):
        files["supported_languages.txt"] = "".join(f"{entry.replace('-', ' ')}\n" for entry in entries)
    for folder in filter(None, (flags.pretrained_model, flags.tokenizer_name_or_path)):
        if (path := Path(folder, _ADDED_TOKENS).expanduser()).is_file():
            files[_ADDED_TOKENS] = read_text_file(path)
    return files


def run_job(flags: Flags, world: World, set_hang_timeout: SetHangTimeout, started: float) -> int:
    """On every rank."""
    config = begin_job(flags, world, translate, set_hang_timeout)
    log = NmtLog(config, world.first(lambda: _extra_files(flags)))
    result = train(config, world, callbacks=[log] * (world.rank == 0), started=started, console=False)
    return EXIT_INTERRUPTED if result.status == "interrupted" else EXIT_FINISHED
