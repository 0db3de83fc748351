"""Classifying time series: `selection` chooses the distances that vote in the `classifier`."""

from nearkin.learn.series.classifier import TimeSeriesClassifier

__all__ = ["TimeSeriesClassifier"]
