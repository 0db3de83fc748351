"""nearkin info"""

import sys

from nearkin.cli.saved import SavedModel
from nearkin.columns.messages import format_count
from nearkin.display.blocks import print_blocks
from nearkin.display.formatting import join_phrases
from nearkin.evaluation.validation import uses_prototypes
from nearkin.report.summary import list_model_facts

_HOLDS_ROWS = (
    "A kNN model contains its training rows, in the columns that it uses. "
    "Share this file only as you would share that data."
)
_HOLDS_PROTOTYPES = (
    "This model contains centres learned from its training rows, and a centre may be a single row. "
    "Share this file only as you would share that data."
)


def run(path: str) -> None:
    saved = SavedModel.read(path, mmap=True)  # no row is needed after loading
    model, schema = saved.model, saved.schema
    facts = [("Estimator", f"nearkin.{type(model).__name__}")]
    if schema.target is not None:
        facts.append(("Target", schema.target))
    if schema.id_column is not None:
        facts.append(("Row ids", schema.id_column))
    if saved.coverage is not None:
        facts.append(("Coverage", f"{saved.coverage:g}"))
    if hasattr(model, "classes_"):
        facts.append(("Classes", join_phrases(model.classes_, 30)))
    if schema.channel_count:
        facts.append(("Needs series of", format_count(schema.channel_count, "channel")))
    facts.append(("Needs columns", join_phrases(schema.types, 5 if schema.channel_count else 100)))
    if row_count := getattr(getattr(model, "estimator_", model), "n_samples_fit_", None):
        facts.append(("Rows held", f"{row_count:,}"))
    warning = (
        _HOLDS_PROTOTYPES if uses_prototypes(model) or hasattr(model, "centroids_") else _HOLDS_ROWS
    )
    print_blocks([facts + list_model_facts(model), warning], sys.stdout)
