"""The model section's keys for a mixture of experts (MoE), and their checks. docs/experts.md has the formulas."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from megalm.config.changed_defaults import ChangedDefault
from megalm.config.values import Count, ListOf, Positive, Section, Size

if TYPE_CHECKING:
    from megalm.config.model import ModelConfig


class ExpertKeys(Section):
    experts: Count = 0
    """Replace each MLP with a [mixture of this many experts](experts.md) (MoE)."""
    expert_hidden: Size = 128
    """The intermediate size of each expert."""
    top_k: Size = 2
    """The number of experts to which each token is routed."""
    shared_experts: Count = 0
    """The number of further experts that every token passes through."""
    shared_expert_hidden: Size | None = None
    """The intermediate size of each shared expert. By default it is `expert_hidden`."""
    shared_expert_gate: bool = False
    """Multiply the shared experts' output by a learned sigmoid gate, as Qwen does."""
    first_dense_layers: Count = 0
    """The number of layers at the start that keep a dense MLP of `ffn_hidden`."""
    dense_layers: ListOf[Size] = []
    """More layers that keep a dense MLP, numbered from 1."""
    router_scores: Literal["softmax", "sigmoid"] = "softmax"
    """The function that turns the router's logits into the experts' scores."""
    normalize_top_k: bool = True
    """Divide the scores of a token's experts by their sum."""
    router_scale: Positive = 1.0
    """The factor by which the routed experts' output is multiplied."""
    expert_groups: Size = 1
    """Grouped routing: divide the experts into this many groups, each scored by the sum of its two best experts."""
    top_groups: Size = 1
    """With `expert_groups`, the number of groups from which a token's experts are chosen."""
    balance_bias: bool = False
    """Balance the experts by a bias that steers the router's choice and not its weights, as DeepSeek-V3 does."""
    expert_bias: bool = False
    """Give the linear layers of the router and of the routed experts biases, as gpt-oss does."""
    capacity_factor: Annotated[Positive | None, ChangedDefault(1.25, only_with="experts")] = None
    """Use top-2 [routing with a capacity](experts.md#routing-with-a-capacity), which drops the tokens of an expert that
    is full. By default no token is dropped."""

    @property
    def shared_size(self) -> int:
        """The intermediate size of all shared experts together."""
        return self.shared_experts * (self.shared_expert_hidden or self.expert_hidden)


# Each key that means nothing without another.
NEEDS = {
    **{key: "experts" for key in ExpertKeys.model_fields if key != "experts"},
    **dict.fromkeys(("shared_expert_hidden", "shared_expert_gate"), "shared_experts"),
}
_DROPLESS_ONLY = (
    "top_k",
    "router_scores",
    "normalize_top_k",
    "router_scale",
    "expert_groups",
    "balance_bias",
)


def expert_problems(config: "ModelConfig") -> Iterator[str]:
    """The contradictions among these keys."""
    if not config.experts:
        return
    if config.mlp:
        yield "model.mlp and model.experts each replace the MLP. Remove one of them"
    if (last := max(config.dense_layers, default=0)) > config.layers:
        yield f"model.dense_layers names layer {last}, and there are {config.layers}"
    if not any(config.has_experts):
        yield f"model.first_dense_layers and model.dense_layers leave none of the {config.layers} layers for experts"
    if config.tying and not all(config.has_experts):
        yield "With model.tying, layers share their blocks, so all of them or none must have experts"
    for key in config.changed(*_DROPLESS_ONLY) if config.capacity_factor else ():
        yield f"model.capacity_factor is top-2 routing by a softmax, so it cannot be used with model.{key}"
    groups, group_size = config.expert_groups, config.experts // config.expert_groups
    if config.experts % groups or group_size < 2:
        yield f"model.expert_groups ({groups}) must divide the {config.experts} experts into groups of two or more"
    if config.top_groups > groups:
        yield f"model.top_groups ({config.top_groups}) is above model.expert_groups ({groups})"
    if config.top_k > (candidates := config.top_groups * group_size):
        yield f"model.top_k ({config.top_k}) is above the {candidates} experts from which a token can choose"


def canonical(config: "ModelConfig") -> dict[str, Any]:
    """One spelling of the keys that can describe the same model in several ways."""
    if not any(config.has_experts):
        return {}
    first = config.has_experts.index(True)
    later = [number for number, sparse in enumerate(config.has_experts, 1) if number > first and not sparse]
    keys: dict[str, Any] = {"first_dense_layers": first, "dense_layers": later}
    count, rest = divmod(config.shared_size, config.expert_hidden)
    keys["shared_experts"], keys["shared_expert_hidden"] = (1, config.shared_size) if rest else (count, None)
    if config.top_groups == config.expert_groups:
        keys |= {"expert_groups": 1, "top_groups": 1}
    return keys
