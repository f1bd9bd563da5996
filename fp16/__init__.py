"""Half-precision training: half weights, fp32 master copies and loss scaling."""

from fp16.buckets import BucketMember, GradientBuckets
from fp16.module import FP16_Module
from fp16.optimizer import FP16_Optimizer
from fp16.scalers import DynamicLossScaler, LossScaler

__all__ = [
    "BucketMember",
    "DynamicLossScaler",
    "FP16_Module",
    "FP16_Optimizer",
    "GradientBuckets",
    "LossScaler",
]
