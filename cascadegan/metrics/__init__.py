"""torchmetrics Metrics. docs/metrics.md has the definitions."""

from cascadegan.metrics.classifier import InceptionScore, SceneAccuracy, SceneKL
from cascadegan.metrics.confusion import SegmentationScores
from cascadegan.metrics.features import FeatureNetwork, load_network
from cascadegan.metrics.learned import LearnedMetrics
from cascadegan.metrics.perceptual import FID, KID, LPIPS, DINOSimilarity
from cascadegan.metrics.pixel import (
    PSNR,
    SSIM,
    CrossViewPSNR,
    CrossViewSD,
    CrossViewSSIM,
    pixel_metrics,
)

__all__ = [
    "FID",
    "KID",
    "LPIPS",
    "PSNR",
    "SSIM",
    "CrossViewPSNR",
    "CrossViewSD",
    "CrossViewSSIM",
    "DINOSimilarity",
    "FeatureNetwork",
    "InceptionScore",
    "LearnedMetrics",
    "SceneAccuracy",
    "SceneKL",
    "SegmentationScores",
    "load_network",
    "pixel_metrics",
]
