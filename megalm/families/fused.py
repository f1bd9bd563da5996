"""The base class of the families that store the MLP's gate and up projections as one matrix."""

from megalm.config import ModelConfig
from megalm.families.llama import Llama
from megalm.families.place import Place

_GATE_AND_UP = ("feed_forward.gate", "feed_forward.up")


class FusedLlama(Llama):
    names = {**Llama.names, **dict.fromkeys(_GATE_AND_UP, "mlp.gate_up_proj")}

    def place(self, name: str, config: ModelConfig) -> Place:
        for number, part in enumerate(_GATE_AND_UP):
            if f"{part}." in name:
                return Place(self.renamed(name, config), part=number, parts=len(_GATE_AND_UP))
        return super().place(name, config)
