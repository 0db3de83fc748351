"""Classifying text.

`terms` turns strings into sparse rows, or `encoders` into dense ones. `space`
learns from them what the labels say: term weights and class centroids. `model` shares the vote
between the nearest documents and the centroids, and `selection` chooses how.
"""

from nearkin.learn.text.classifier import TextClassifier
from nearkin.learn.text.explanation import TextExplanation

__all__ = ["TextClassifier", "TextExplanation"]
