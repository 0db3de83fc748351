import numpy as np
import pytest

from nearkin import TextClassifier


@pytest.fixture(scope="session")
def corpus():
    """Three classes of unequal size: common words, and a few that lean to the class."""
    rng = np.random.default_rng(0)
    labels = rng.choice(["art", "food", "sport"], 400, p=[0.2, 0.3, 0.5])
    texts = []
    for label in labels:
        topics = np.where(rng.random(3) < 0.8, label, rng.choice(labels, 3))
        own = [f"{topic}{rng.integers(12)}" for topic in topics]
        texts.append(" ".join([*own, *(f"w{rank}" for rank in rng.zipf(1.4, 8))]))
    return texts[:300], labels[:300], texts[300:], labels[300:]


@pytest.fixture(scope="session")
def text_model(corpus):
    return TextClassifier(centre_share=0.5).fit(*corpus[:2])
