"""The inference shell. Arguments are read as literals, and nothing that is typed is run."""

import ast
import cmd
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from megalm.frontends.experiment.folder import Folder
from megalm.frontends.experiment.loaded import LoadedTrainer
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.files import write_text

_TOP = 10


def _literal(argument: str, kind: type, example: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(argument.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = None
    if type(value) is not kind:
        raise UserError(f"Write the argument as in: {example}")
    return value


def _text(argument: str) -> str:
    quoted = argument.lstrip().startswith(("'", '"')) or not argument.strip()
    return _literal(argument, str, '"some text"') if quoted else argument


class Shell(cmd.Cmd):
    prompt = "(model) "

    def __init__(self, trainer: LoadedTrainer, folder: Folder, load: Callable[[str], LoadedTrainer]) -> None:
        super().__init__()
        self.use_rawinput = sys.stdin.isatty()
        self._trainer, self._folder, self._load = trainer, folder, load
        self._targets: list[int] = []
        self._commands: list[str] = []
        self._transcript: list[str] = []

    def run(self) -> None:
        self._say(f"Step {self._trainer.step} of {self._folder.path}. Type help for the commands.")
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            while True:
                try:
                    return self.cmdloop()
                except KeyboardInterrupt:  # As in other shells, it ends the command or the line.
                    self._say("\nInterrupted. Type quit to leave.")
        finally:
            signal.signal(signal.SIGINT, before)

    def _say(self, text: str) -> None:
        shown = "".join(mark if mark.isprintable() or mark in "\n\t" else ascii(mark)[1:-1] for mark in text)
        self._transcript.append(shown)
        print(shown, file=self.stdout, flush=True)

    def onecmd(self, line: str) -> bool:
        if line == "EOF":
            return True
        if not line.strip():
            return False
        line = line.encode(errors="replace").decode()
        self._transcript.append(self.prompt + line)
        try:
            return super().onecmd(line)
        except Exception as error:
            self._say(f"Error: {error}" if isinstance(error, UserError | RunFailed) else f"Error: {error!r}")
            return False
        finally:
            self._commands.append(line)

    def default(self, line: str) -> None:
        raise UserError(f"There is no command {line.split()[0]}. Type help.")

    def do_generate(self, argument: str) -> None:
        """generate "text": what the model writes for this source."""
        self._say(self._trainer.generate([_text(argument)])[0])

    @torch.no_grad()
    def do_next_token(self, argument: str) -> None:
        """next_token "text": the likeliest first tokens for this source, and then the target tokens by rank.

        For a decoder-only model, a text with the separator in it is continued as it is.
        """
        trainer, text = self._trainer, _text(argument)
        prompt, ids = trainer.dl_factory.prompt(text), trainer.tokenizer.encode(text)
        continues = trainer.dl_factory.is_decoder_only and prompt[-1] in ids
        logits = trainer.model.next_logits(ids if continues else prompt)
        probabilities, order = logits.softmax(0).sort(descending=True)
        ranked = order.tolist()

        def show(ranks: Iterable[int]) -> None:
            for rank in ranks:
                (token,) = trainer.tokenizer.spell([ranked[rank]])
                self._say(f"{rank + 1:6d}  {float(probabilities[rank]):.4f}  {token}")

        show(range(min(_TOP, len(ranked))))
        if self._targets:
            self._say("Target tokens:")
            show(sorted(map(ranked.index, self._targets)))

    def do_tokenize(self, argument: str) -> None:
        """tokenize "text": its tokens and their ids."""
        ids = self._trainer.tokenizer.encode(_text(argument))
        self._say(f"{self._trainer.tokenizer.spell(ids)}\n{ids}")

    def do_set_target_tokens(self, argument: str) -> None:
        """set_target_tokens ["a", "b"]: the tokens that next_token always ranks."""
        tokenizer, targets = self._trainer.tokenizer, []
        for word in _literal(argument, list, '["a", "b"]'):
            if len(ids := tokenizer.encode(str(word))) != 1 or ids == [tokenizer.unk_id]:
                raise UserError(f"{word!r} is not one token of the vocabulary.")
            targets += ids
        self._targets = targets

    def do_set_gen_max_length(self, argument: str) -> None:
        """set_gen_max_length N: the most tokens, counting a decoder-only model's prompt."""
        if (length := _literal(argument, int, "64")) < 2:
            raise UserError("The length must be at least 2.")
        self._trainer.max_length = length

    def do_list_checkpoints(self, argument: str) -> None:
        """list_checkpoints: those of this experiment."""
        best = self._folder.best()
        self._say("\n".join(name + " (best)" * (name == best) for name in self._folder.names()))

    def do_load(self, argument: str) -> None:
        """load NAME: another checkpoint."""
        length, self._trainer = self._trainer.max_length, self._load(_text(argument).strip())
        self._trainer.max_length = length
        self._say(f"Loaded step {self._trainer.step}.")

    def do_history(self, argument: str) -> None:
        """history: the commands so far."""
        self._say("\n".join(self._commands))

    def do_save_shell(self, argument: str) -> None:
        """save_shell: write the commands and their answers to the experiment's folder."""
        path = self._folder.path / f"shell_{time.strftime('%Y%m%d-%H%M%S')}.txt"
        write_text(path, "\n".join(self._transcript) + "\n")
        self._say(f"Saved {path}.")

    def do_quit(self, argument: str) -> bool:
        """quit, exit or close: leave."""
        return True

    do_exit = do_close = do_quit
