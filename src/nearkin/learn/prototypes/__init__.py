"""A few learned prototypes per class in place of the training rows.

`initialization` divides the prototypes among the classes and places them by k-means. `refinement`
sets the temperature of their vote and minimizes the soft nearest-neighbor loss. `sizing` runs both,
and chooses the count. A row is compared only with its nearest few prototypes, which the search
finds, so no step grows with rows times prototypes, and training uses the vote that predicts.
"""

from nearkin.learn.prototypes.classifier import PrototypeClassifier

__all__ = ["PrototypeClassifier"]
