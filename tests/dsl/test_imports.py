"""`import`: what it reads, what it refuses, and that results and pickles need no other file."""

import pickle
import shutil

import numpy as np
import pytest

import quivers
from quivers.dsl.imports import MAX_IMPORT_DEPTH
from quivers.errors import QuiversError

from support.programs import assert_close

MAIN = """import "parts/left.qvr", "parts/right.qvr"
import transforms
object Row : FinSet
program p
    sample a <- prior(1)
    let m : Row = a + left(center(x)) + right(x)
    observe y : Row <- Normal(m, 1)
"""
FILES = {
    "main.qvr": MAIN,
    "parts/left.qvr": 'import "base.qvr"\nfunction left(u) = twice(u)',
    "parts/right.qvr": 'import "../parts/base.qvr"\nfunction _one() = 1\nfunction right(u) = twice(u) + _one()',
    "parts/base.qvr": "function twice(u) = 2 * u\nprogram prior(s)\n    sample v <- Normal(0, s)\n    return v",
}
DATA = {"x": np.array([1.0, 2.0, 6.0]), "y": np.array([0.0, 3.0, 19.0])}


def written(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / next(iter(files))


def test_a_result_and_a_pickle_carry_all_that_was_imported(tmp_path):
    model = quivers.load(written(tmp_path / "source", FILES)).morphism
    quivers.fit(model, DATA, seed=0).save(tmp_path / "fit.nc")
    pickled = pickle.dumps(model)
    shutil.rmtree(tmp_path / "source")
    result = quivers.load_result(tmp_path / "fit.nc")
    assert_close(result.predict({"x": [4.0]})["m"][..., 0], result["a"] + 2 * (4 - 3) + 2 * 4 + 1)
    values = DATA | {"a.v": 0.5}
    assert_close(pickle.loads(pickled).log_joint(None, values), model.log_joint(None, values))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.qvr": 'import "b.qvr"', "b.qvr": 'import "a.qvr"'}, "cycle: a.qvr → b.qvr → a.qvr"),
        ({"a.qvr": 'import "a.qvr"'}, "cycle"),
        ({"a.qvr": 'import "b.py"', "b.py": ""}, "only `.qvr`"),
        ({"a.qvr": 'import "b.qvr"'}, "Cannot read"),
        ({"a.qvr": 'import "b.qvr"', "b.qvr/c": ""}, "not a plain file"),
        ({"a.qvr": "import transform"}, "Did you mean `transforms`"),
        ({"a.qvr": 'import "b.qvr"', "b.qvr": "function f(u) = v"}, "b.qvr(?s:.*)Imported from(?s:.*)a.qvr"),
        ({"a.qvr": "import transforms\nfunction center(u) = u"}, "defines `center`, and so does"),
        ({"a.qvr": 'import "b.qvr"\nprogram p\n    let v = _f(1)', "b.qvr": "function _f(u) = u"}, "no function `_f`"),
        ({f"{n}.qvr": f'import "{n + 1}.qvr"' for n in range(MAX_IMPORT_DEPTH + 2)}, "nested more than"),
    ],
)
def test_a_bad_import_is_named(tmp_path, files, message):
    with pytest.raises(QuiversError, match=message):
        quivers.load(written(tmp_path, files))


def test_the_transforms_of_the_library():
    x = DATA["x"]
    expected = {
        "standardize(x)": (x - 3) / x.std(ddof=1),
        "rescale(x, -1)": [-1, -0.6, 1],
        "hinge(x, 2)": [0, 0, 4],
        "saturation(x, 2, 2)": x**2 / (4 + x**2),
    }
    for call, values in expected.items():
        model = quivers.loads(f"import transforms\nobject Row : FinSet\nprogram p\n    let v : Row = {call}").morphism
        assert_close(model.simulate(None, (), DATA)["v"], values)


def test_a_link_to_another_kind_of_file_is_not_read(tmp_path):
    path = written(tmp_path, {"a.qvr": 'import "b.qvr"', "secret.txt": "password"})
    try:
        (tmp_path / "b.qvr").symlink_to(tmp_path / "secret.txt")
    except OSError:
        pytest.skip("this system makes no links")
    with pytest.raises(QuiversError, match=r"only `\.qvr`"):
        quivers.load(path)
