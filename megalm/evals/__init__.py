"""Downstream evaluation on the weights of a running job. See docs/evaluation.md."""

from megalm.evals.evaluator import Evaluator, check_evals
