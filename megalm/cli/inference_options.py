"""The options and the launch code of the commands that use a trained model."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from typer import Argument, Context, Exit, Option

from megalm.cli.launch_options import Launch
from megalm.runtime.errors import EXIT_FINISHED, UserError

if TYPE_CHECKING:
    from megalm.runtime.world import World

_HANG_SECONDS = 600


def _short_dtype_name(value: str | None) -> str | None:
    names = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
    if value not in (None, *names, *names.values()):
        raise UserError(f"--dtype is {value}. Choose one of {', '.join(names.values())}.")
    return value and names.get(value, value)


Model = Annotated[
    str, Argument(metavar="MODEL", help="A run folder, checkpoint, model folder or hub name[@revision].")
]
Nproc = Annotated[int | None, Option(min=1, help="Split the model over this many ranks on this host.")]
TensorSize = Annotated[
    int | None, Option(min=1, help="Tensor-parallel degree, by default --nproc. The rest is data-parallel.")
]
Dtype = Annotated[
    str | None, Option(metavar="fp32|bf16|fp16", callback=_short_dtype_name, help="The dtype of the weights.")
]
TokenizerName = Annotated[
    str | None, Option(metavar="NAME", help="A tokenizer's path or hub name, for a model that has none.")
]
Window = Annotated[int | None, Option(min=1, help="Context length in tokens. By default the model's own.")]
Average = Annotated[int, Option(min=1, help="Average this many consecutive checkpoints, ending with MODEL.")]
From = Annotated[
    str | None, Option("--from", metavar="LANG", help="Source language. By default the first one trained.")
]
To = Annotated[str | None, Option("--to", metavar="LANG", help="Target language.")]


@dataclass(frozen=True)
class Job:
    """A model and the ranks that run it."""

    model: str
    nproc: int | None
    tensor: int | None
    dtype: str | None
    tokenizer: str | None
    window: int | None = None
    average: int = 1
    translates: bool = False

    def run(self, context: Context, use: Callable[[Any, "World"], None]) -> NoReturn:
        """Call `use(loaded model, world)` on every rank, and exit."""
        launch = Launch(self.nproc)
        if launch.starts_ranks:
            from megalm.convert import open_model
            from megalm.inference import check_usable

            tensor = self._tensor_size(launch.ranks)
            with open_model(self.model, quick=True, average=self.average) as stored:
                self._check_kind(stored.config.has_encoder)
                check_usable(stored, tensor, self.tokenizer)
            raise Exit(launch.start(_rank_arguments(context), _HANG_SECONDS, time.time()))

        def work(world: "World", set_hang_timeout: Callable[[float], None]) -> int:
            import mpu
            from megalm.inference import load
            from megalm.runtime.hardware import keep_freed_memory
            from megalm.runtime.world import PATIENCE

            mpu.initialize_model_parallel(self._tensor_size(world.size), timeout=PATIENCE)
            options: Any = {"dtype": self.dtype or "fp32", "tokenizer": self.tokenizer, "window": self.window}
            with world.taking_its_time():
                model = load(self.model, world=world, average=self.average, **options)
                self._check_kind(model.config.has_encoder)
                keep_freed_memory()
                use(model, world)
            mpu.destroy_model_parallel()
            return EXIT_FINISHED

        raise Exit(launch.join(work))

    def _check_kind(self, has_encoder: bool) -> None:
        if has_encoder and not self.translates:
            raise UserError(
                f"{self.model} is an encoder-decoder. Use `megalm translate`, which also scores pairs."
            )
        if self.translates and not has_encoder:
            raise UserError(f"{self.model} has no encoder, so it cannot translate. Use `megalm generate`.")

    def _tensor_size(self, ranks: int) -> int:
        if ranks % (self.tensor or ranks):
            raise UserError(
                f"--tensor is {self.tensor}, which does not divide the {ranks} rank(s). Set --nproc."
            )
        return self.tensor or ranks


def refuse_unused(parameters: Sequence[str], circumstance: str) -> None:
    """Raise UserError for the first of these options, which the user gave although they would have no effect."""
    if parameters:
        raise UserError(f"--{parameters[0].replace('_', '-')} means nothing {circumstance}. Leave it out.")


def direction(source: str | None, target: str | None) -> tuple[str, str] | None:
    if (source is None) != (target is None):
        raise UserError("Give both --from and --to, or neither.")
    return None if source is None or target is None else (source, target)


def _rank_arguments(context: Context) -> list[str]:
    """Rebuild this command's arguments for a rank, which means without --nproc."""
    options, positional = [], []
    for parameter in context.command.params:
        value, flag = context.params[parameter.name or ""], parameter.opts[0]
        if parameter.param_type_name == "argument":
            positional.append(str(value))
        elif value is True:
            options.append(flag)
        elif flag != "--nproc" and value is not None and value is not False:
            options += [f"{flag}={item}" for item in (value if isinstance(value, list | tuple) else [value])]
    return [context.info_name or "", *options, "--", *positional]
