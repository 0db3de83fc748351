import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from typer.testing import CliRunner

import nearkin
from nearkin.cli.app import app
from nearkin.search import runs
from tests.io.saved_models import BASIC_CASES, compute_answers, fit_case
from tests.search.conftest import plan_steps  # noqa: F401

OTHER_CASES = "dtw", "precomputed", "sparse-weighted", "two-labels"
LINEAR_TRANSFORMERS = "FeatureWeighter", "NeighborhoodComponentsAnalysis"


@pytest.mark.parametrize("name", [*BASIC_CASES, *OTHER_CASES])
def test_every_model_is_searched_and_keeps_its_answers(name, plan_steps):  # noqa: F811
    model = fit_case(name)
    expected = compute_answers(model, name)
    plan_steps.clear()
    assert nearkin.warm_up_model(model) is model
    has_no_queries = hasattr(model, "fit_resample") or name in LINEAR_TRANSFORMERS
    assert plan_steps or has_no_queries
    np.testing.assert_equal(compute_answers(model, name), expected)


def test_later_queries_neither_compile_nor_build(plan_steps):  # noqa: F811
    rng = np.random.default_rng(0)
    X, queries = rng.random((30_000, 4)), rng.random((3000, 4))
    model = make_pipeline(StandardScaler(), nearkin.KNeighborsClassifier()).fit(X, X[:, 0] > 0.5)
    nearkin.warm_up_model(model)
    plan_steps.clear()
    compilation_count = runs._compilations.count
    for count in 1, 20, 3000:
        model.predict(queries[:count])
        model.predict_proba(queries[:count].astype(np.float32))
    assert plan_steps[-1].backend == "kdtree"
    assert plan_steps[-1].estimates["kdtree"].build_time == 0
    assert runs._compilations.count == compilation_count


def test_a_tree_is_searched(plan_steps):  # noqa: F811
    tree = nearkin.KDTree(np.eye(9))
    assert nearkin.warm_up_model(tree) is tree
    assert plan_steps


def test_an_unfitted_model_is_refused():
    with pytest.raises(NotFittedError):
        nearkin.warm_up_model(nearkin.KNeighborsClassifier())


def test_the_command_searches_a_saved_model(tmp_path, plan_steps):  # noqa: F811
    nearkin.save(fit_case("KNeighborsClassifier"), tmp_path / "model")
    plan_steps.clear()
    result = CliRunner().invoke(app, ["warm-up", str(tmp_path / "model")])
    assert result.exit_code == 0, result.output
    assert plan_steps


def test_one_approximate_query_needs_no_new_kernel():
    script = """
        import nearkin
        from numba.core import event
        from tests.search.tables import draw_embeddings

        X = draw_embeddings(20_000)
        model = nearkin.warm_up_model(nearkin.NearestNeighbors(target_recall=0.8).fit(X))
        with event.install_recorder("numba:compiler_lock") as recorder:
            model.kneighbors(X[:1])
        assert not recorder.buffer
    """
    # In this process, another test may have loaded the kernel.
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=root, check=True)
