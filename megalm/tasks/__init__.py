"""What is trained: the batch of each step and its loss terms. Each is a `megalm.contracts.Task`."""

from megalm.tasks._causal_lm import CausalLMTask

__all__ = ["CausalLMTask"]
