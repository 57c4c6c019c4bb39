"""Truth files give the right answers that they mean, or an error that names what is not understood."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import attn_vlad as av
from attn_vlad.retrieval.measuring import truth
from attn_vlad.retrieval.measuring.evaluation import evaluate

from .photos import tiny_model, write_photos

QUERIES, PHOTOS = ["/q/a.jpg", "/q/b.jpg"], ["/d/0.jpg", "/d/1.jpg", "/d/x/2.png", "/d/y/2.png"]


def table(text, folder, queries=QUERIES, photos=PHOTOS):
    (folder / "t.csv").write_text(text)
    return [list(right) for right in truth.by_table(queries, photos, folder / "t.csv")]


@pytest.mark.parametrize(
    "text",
    [
        "query,positive,negative\na.jpg,0.jpg,1.jpg\nb.jpg,x/2.png,0.jpg",
        "anchor,hard_negative,pos\na.jpg,1.jpg,0.jpg\nb.jpg,0.jpg,x/2.png",
        "query,match,non-match\na.jpg,0.jpg,1.jpg\nb.jpg,x/2.png,0.jpg",
        "# query positive negative\na.jpg 0.jpg 1.jpg\nb.jpg x/2.png 0.jpg",
        "query,photo,is_match\na.jpg,0.jpg,1\na.jpg,1.jpg,0\nb.jpg,x/2.png,TRUE",
        "query,photo,match\na.jpg,0.jpg,1\na.jpg,1.jpg,0\nb.jpg,x/2.png,1",
        "query,photo,label\na.jpg,0.jpg,positive\na.jpg,1.jpg,negative\nb.jpg,x/2.png,positive",
        "query,image,ground truth\na,0,1\na,1,0\nb,x/2,1",
        "query,reference\na.jpg,0\nb.jpg,x/2",
        "queryName,dbName\na,0\nb,x/2",
        "a,0\nb,x/2",
        ",query,match\n0,a,0\n1,b,x/2",
        "query,match,note\na.jpg,0.jpg,unlike 1.jpg\nb.jpg,x/2.png,1.jpg",
    ],
)
def test_a_table_gives_its_matches_and_nothing_else(text, tmp_path):
    assert table(text, tmp_path) == [[0], [2]]


def test_names_that_look_like_comments_or_titles_are_names(tmp_path):
    assert table("#1.jpg,0.jpg\n# checked", tmp_path, ["/q/#1.jpg"]) == [[0]]
    assert table("query_1,db_1", tmp_path, ["/q/query_1.jpg"], ["/d/db_1.jpg"]) == [[0]]


def test_two_columns_may_have_any_titles(tmp_path):
    assert table("night,day\na.jpg,0.jpg,1.jpg", tmp_path) == [[0, 1], []]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("query,match,predicted\na.jpg,0.jpg,1.jpg", "line 2: the column 'predicted' is not understood"),
        ("query,match,distance\na.jpg,0.jpg,310.5", "the column 'distance'"),
        ("query,match,label\na.jpg,0.jpg,2", "the column 'label'"),
        ("query,match,label\na.jpg,0.jpg,different", "line 2: expected yes or no.*'different'"),
        ("query,match,is_match\na.jpg,0.jpg,", "line 2: expected yes or no"),
        ("query,match,negative\na.jpg,0.jpg,1.jpg,x/2.png", "the column 4"),
        ("id,query,match\n0,a,1\n1,b,x/2", "the column 'id'"),
        ("query_id,query_path,match\n7,a.jpg,0.jpg", "one column of queries"),
        ("query,reference\na.jpg,7", "line 2: the indexed photo '7' does not exist"),
        ("query,reference\na.jpg,2", "'2' is ambiguous"),
        ("c,7\na,0", "line 1: the query 'c' does not exist"),
        ("query,match\nc,7\na,0", "line 2: the query 'c' does not exist"),
        ("query,match\na.jpg,0.jpg\n,1.jpg", "line 3: the query is missing"),
        ("a,0,1\nb,1,0", "labels or photos"),
        ("c,7\nd,8", "names none"),
    ],
)
def test_what_is_not_understood_is_named(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        table(text, tmp_path)


@given(
    st.lists(st.lists(st.booleans(), min_size=2, max_size=2), min_size=2, max_size=2),
    st.permutations(range(3)),
    st.sampled_from(",;\t "),
    st.sampled_from(["", ".jpg"]),
)
def test_columns_come_in_any_order(tmp_path_factory, right, order, delimiter, suffix):
    rows = [["query", "image", "same"]]
    rows += [[f"{'ab'[q]}{suffix}", f"{p}{suffix}", str(int(right[q][p]))] for q in range(2) for p in range(2)]
    text = "\n".join(delimiter.join(row[column] for column in order) for row in rows)
    assert table(text, tmp_path_factory.mktemp("table")) == [list(np.flatnonzero(row)) for row in right]


@pytest.fixture(scope="module")
def indexed(tmp_path_factory):
    """Photos 0 to 3, indexed in another order than that of their names, and 2 and 3 as queries."""
    folder = tmp_path_factory.mktemp("truth")
    photos, queries = (sorted(write_photos(folder / n, s).iterdir()) for n, s in (("db", range(4)), ("q", (2, 3))))
    with av.Index.create(folder / "index", tiny_model()) as index:
        index.add(photos[::-1])
        yield lambda path, tolerance=None: evaluate(index, queries, str(path), tolerance).recall[0]


@pytest.mark.parametrize(
    ("array", "recall"),
    [
        ([[2], [3]], 100),
        ([2, 0], 50),
        ([[2, 1, -1], [-1, -1, -1]], 50),
        (np.eye(4, dtype=bool)[2:], 100),
        (np.eye(4)[2:], 100),
    ],
)
def test_a_npy_file_numbers_the_photos_by_name(array, recall, indexed, tmp_path):
    np.save(tmp_path / "gt.npy", array)
    assert indexed(tmp_path / "gt.npy") == recall


def test_lists_beside_the_file_give_the_order(indexed, tmp_path):
    np.save(tmp_path / "set_gt.npy", [[0], [3]])
    np.save(tmp_path / "set_qImages.npy", ["query/003.png", "query/002.png"])
    np.save(tmp_path / "set_dbImages.npy", [f"ref/00{n}.png" for n in (3, 0, 1, 2)])
    assert indexed(tmp_path / "set_gt.npy") == 100
    np.save(tmp_path / "set_dbImages.npy", [f"ref/00{n}.png" for n in (3, 0, 1, 7)])
    with pytest.raises(ValueError, match=r"set_dbImages.npy.*'ref/007.png' does not exist"):
        indexed(tmp_path / "set_gt.npy")


def test_a_npz_file_of_positions_brings_its_radius(indexed, tmp_path):
    photos = np.array([[584825.0, 4476945.0 + 100 * n] for n in range(4)])
    np.savez(tmp_path / "gt.npz", utmDb=photos, utmQ=photos[2:] + np.array([[9, 0], [11, 0]]), posDistThr=10)
    assert (indexed(tmp_path / "gt.npz"), indexed(tmp_path / "gt.npz", 12)) == (50, 100)


def test_an_order_that_matters_is_not_guessed(tmp_path):
    names = ["/d/1.jpg", "/d/10.jpg", "/d/2.jpg"]
    np.save(tmp_path / "gt.npy", [0, 1, 2])
    assert [list(right) for right in truth.by_array(names, names, tmp_path / "gt.npy")] == [[0], [1], [2]]
    np.save(tmp_path / "gt.npy", [1, 1, 2])
    with pytest.raises(ValueError, match="before or after"):
        truth.by_array(names, names, tmp_path / "gt.npy")


class LeavesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["gt.npy", "gt.npz"])
def test_pickled_truth_is_refused_as_that_and_never_run(name, indexed, tmp_path):
    objects = np.array([LeavesAFile(tmp_path / "ran")] * 2)
    (np.save if name.endswith("y") else np.savez)(tmp_path / name, objects)
    with pytest.raises(ValueError, match="pickled Python objects"):
        indexed(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1, 2, 3], r"each of 2 queries, got int64 \[3\]"),
        ([3, 4], "from 0 to 3.*got 4"),
        ([0.5, 1], "got 0.5"),
        (["a.jpg", "b.jpg"], "photo numbers"),
        (np.ones((2, 5), bool), "each of 4 indexed photos"),
        ({"positions": np.zeros((4, 2))}, "utmQ and utmDb.*positions"),
        ({"utmQ": np.zeros((2, 2)), "utmDb": np.zeros((5, 2))}, "utmDb as the positions of 4 indexed photos"),
        ({"utmQ": np.full((2, 2), np.nan), "utmDb": np.zeros((4, 2))}, "utmQ has positions that are missing"),
        (b"\x93NUMPY\x01", "damaged"),
    ],
)
def test_an_array_that_does_not_fit_is_refused_with_its_cause(content, message, indexed, tmp_path):
    path = tmp_path / ("gt.npz" if isinstance(content, dict) else "gt.npy")
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif isinstance(content, dict):
        np.savez(path, **content)
    else:
        np.save(path, content)
    with pytest.raises(ValueError, match=message):
        indexed(path)
