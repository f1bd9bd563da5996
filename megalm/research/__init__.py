"""Research options. Each is a model converter or a loss term, and no other part of a job knows it by name.

Their config keys are in `megalm.config`, and docs/options.md has their formulas.
"""

from megalm.config.registry import register
from megalm.research import (
    adaptors,
    distillation,
    ewc,
    gates,
    heads,
    layer_drop,
    loss_terms,
    low_rank,
    prompts,
    wait_k,
)

# The order matters. Hooks run in the order in which their converters add them, and a loss term that takes a share of
# the loss scales down all the terms before it.
_CONVERTERS = {
    "lora": low_rank.AddLoRA,
    "ia3": low_rank.AddIA3,
    "prompts": prompts.AddPrompts,
    "gates": gates.AddGates,
    "adaptors": adaptors.AddAdaptors,
    "layer_drop": layer_drop.LayerDrop,
    "wait_k": wait_k.WaitK,
    "learned_temperature": heads.AddTemperature,
    "domain_classifier": heads.AddDomainClassifier,
}
_LOSSES = {
    "calibrated": heads.CalibratedCrossEntropy,
    "ewc": ewc.Consolidation,
    "domain": heads.DomainLoss,
    "layer_softmax": loss_terms.LayerSoftmaxes,
    "entropy": loss_terms.Entropy,
    "distillation": distillation.Distillation,
    "gates": gates.OpenGates,
    "contrastive": loss_terms.Contrastive,
    "unification": loss_terms.Unification,
}
for _name, _converter in _CONVERTERS.items():
    register("converter", _name)(_converter)
for _name, _loss in _LOSSES.items():
    register("loss", _name)(_loss)
