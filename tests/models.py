"""Tiny models whose every parameter is random, so that no bias or norm can be mislaid unseen."""

import torch

import mpu
from data_utils.tokenization import load_tokenizer
from megalm.config import ModelConfig
from megalm.inference import LanguageModel
from megalm.models import model_class

SIZES = {"layers": 2, "hidden": 32, "heads": 4, "ffn_hidden": 48, "vocab_size": 271, "max_positions": 24}
XL = {"arch": "transformer_xl", "memory": 12, "attention_span": 12}
VARIANTS = {
    "learned": {},
    "llama": {"arch": "llama", "kv_heads": 2, "qk_norm": True},
    "alibi": {"positions": "alibi", "activation": "relu2", "tie_embeddings": False},
    "sinusoidal": {"positions": "sinusoidal", "scale_embedding": True, "activation": "geglu"},
    "none": {"positions": "none", "head_size": 6},
    "relative": XL,
}
MANY_OPTIONS = {
    "model": {
        "lora_rank": 2,
        "ia3": True,
        "prompts": 2,
        "prompt_hidden": 4,
        "adaptors": "deep",
        "adaptor_hidden": 4,
        "experts": 3,
        "expert_hidden": 8,
        "capacity_factor": 1.25,
        "head_gates": True,
        "layer_drop": 0.2,
        "positions": "xpos",
        "wait_k": 2,
        "mixed_wait_k": True,
        "learned_temperature": True,
        "output_bias": True,
    },
    "loss": {"softmax_layers": [1], "entropy_weight": 0.1, "contrastive": True},
}
MBART = {"arch": "mbart", "encoder_layers": 1, "encoder_heads": 2, "encoder_ffn_hidden": 24}


def random_model(kind=None, **keys):
    """This rank's shard of the same model on any layout."""
    config = ModelConfig(**SIZES | {"dropout": 0} | keys)
    model = (kind or model_class(config)).build(config, None).eval()
    for name, placement in mpu.shard_map(model).items():
        for box in placement.boxes:
            mpu.keyed_normal_(model.get_parameter(name), box, 0, 1 if "norm.weight" in name else 0.3)
    return model


def language_model(world=None, **keys):
    return LanguageModel(random_model(**keys), load_tokenizer("byte"), world=world)


def random_tokens(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0))


def random_transformers(kind, **settings):
    import transformers

    sizes = {"vocab_size": 271, "num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
    ids = {"bos_token_id": 256, "eos_token_id": 256, "max_position_embeddings": 24}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | ids | settings)
    kernel = "eager" if kind == "gemma2" else None  # The default kernel leaves out its soft-capping.
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=kernel).eval()
    router_biases = [buffer for name, buffer in model.named_buffers() if name.endswith("correction_bias")]
    for tensor in (*model.parameters(), *router_biases):
        tensor.detach().add_(torch.randn_like(tensor) / 5)
    return model


def random_bart(kind, vocab_size=21, seed=0, **settings):
    import transformers

    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "max_position_embeddings": 24}
    sizes |= {
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 24,
        "decoder_ffn_dim": 48,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=vocab_size, scale_embedding=kind == "mbart", **sizes | settings
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    for tensor in (*model.parameters(), model.final_logits_bias):
        tensor.detach().add_(torch.randn_like(tensor) / 5)
    model.final_logits_bias[0, 2] += 2.5  # So that some hypotheses end by themselves.
    return model


def whole_weights(model):
    """By the checkpoint's names, in one process."""
    boxes = [(name, box) for name, placement in mpu.shard_map(model).items() for box in placement.boxes]
    return {box.name: box.of_local(model.get_parameter(name)).detach() for name, box in boxes}
