import gzip
import pickle
import zipfile

import numpy as np
import pytest
from analysis_helpers import load_notes, load_scores, read_results
from hypothesis import given, settings
from hypothesis import strategies as st

from analysis import InputError
from analysis.readers import read_runs
from analysis.readers.labels import parse_label
from analysis.results.methods import Method

CLEAN = "method,env,seed,step,return\nm,e,1,1000,9.5\nm,e,1,2000,1234.5\nm,e,1,3000,-0.25\nm,e,2,3000,7\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def write_csv(tmp_path, text, encoding="utf-8"):
    (tmp_path / "curves.csv").write_bytes(text.encode(encoding))
    return tmp_path / "curves.csv"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        EUROPEAN,
        EUROPEAN.replace("000", ".000").replace("1234", "1.234"),
        CLEAN.replace("1234.5", '"1,234.5"'),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("m,", "m\u00a0,", 1),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("method,env,seed,step,return", "Method,ENV,Seed,Step,Return"),
        "\n".join(",".join(reversed(line.split(","))) for line in CLEAN.splitlines()),
        "\n".join([CLEAN.splitlines()[0], *reversed(CLEAN.splitlines()[1:])]),
        CLEAN.replace("\n", "\n\n,,,,\n"),
        "Results, by method\n\n" + CLEAN,
        '\ufeff"Results";;;;\r\n' + EUROPEAN.replace("\n", "\r\n"),
        CLEAN.replace("m,e,2", "method,env,seed,step,return\nm,e,2.0"),
    ],
)
def test_csv_dialects_give_the_same_scores(tmp_path, text):
    # The window leaves out the row at step 1000, which is exactly on its edge.
    assert load_scores(write_csv(tmp_path, text), window=2000) == {("m", "e", "1"): 617.125, ("m", "e", "2"): 7}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (CLEAN.splitlines()[0], "no rows"),
        (CLEAN.replace("return", "reward"), "no column return"),
        (CLEAN.replace("return", "return,Return"), "return appears twice"),
        (CLEAN.replace("9.5", "9,5"), "line 2: 6 values under 5 columns"),
        (CLEAN.replace("-0.25", "oops"), "line 4: the return 'oops' is not a number"),
        (EUROPEAN.replace("-0,25", ""), "line 4: the return is empty"),
        (CLEAN.replace("m,e,2", ",e,2"), "line 5: the method is empty"),
        (CLEAN.replace("1000", "10.5"), "line 2: the step '10.5' is not a whole number"),
        ("method;env;seed;step;return\nm;e;1;10;1.234\n", "line 2: .* 1.234 .* --decimal"),
        ('method,env,seed,step,return\nm,e,1,10,"1,234"\n', "line 2: .* 1,234 .* --decimal"),
    ],
)
def test_invalid_csv_is_rejected_with_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_results(write_csv(tmp_path, text))


def test_other_encoding_is_rejected_by_name(tmp_path):
    with pytest.raises(InputError, match="UTF-8"):
        read_results(write_csv(tmp_path, CLEAN, "utf-16"))


@pytest.mark.parametrize(("decimal", "expected"), [(".", 1.234), (",", 1234)])
def test_decimal_option_resolves_ambiguity(tmp_path, decimal, expected):
    path = write_csv(tmp_path, "method;env;seed;step;return\nm;e;1;10;1.234\n")
    assert load_scores(path, decimal=decimal) == {("m", "e", "1"): expected}


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.lists(st.floats(-1e9, 1e9), max_size=5), st.sampled_from([",.", ";,", ";.", "\t,"]))
def test_numbers_round_trip_with_any_delimiter_and_decimal_mark(tmp_path_factory, values, marks):
    values = [*values, 0.5]
    rows = "".join(f"m,e,1,{step},{value!r}\n" for step, value in enumerate(values))
    text = ("method,env,seed,step,return\n" + rows).translate(str.maketrans(",.", marks))
    (run,) = read_runs([write_csv(tmp_path_factory.mktemp("csv"), text)], [])
    assert list(run.episodes["return"]) == values


def test_duplicate_seed_in_one_file_counts_once(tmp_path):
    path = write_csv(tmp_path, "method,env,seed,step,return\nm,e,1,1,1\nm,e,1,2,3\nm,e,1,1,50\nm,e,1,2,70\n")
    assert load_scores(path) == {("m", "e", "1"): 2}
    assert "duplicate seed" in load_notes(path)


def test_short_runs_are_named(tmp_path):
    rows = "".join(f"m,e,{seed},{step},1\n" for seed, step in enumerate([100, 100, 100, 70, 10]))
    path = write_csv(tmp_path, "method,env,seed,step,return\n" + rows)
    assert [seed for _, _, seed in load_scores(path)] == ["0", "1", "2", "3"]
    assert "perhaps unfinished: m on e, seed 3" in load_notes(path)
    assert "unfinished at step 10 where most reach 100: m on e, seed 4" in load_notes(path)


def write_workbook(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")


@pytest.mark.parametrize(
    ("name", "write_file"),
    [
        ("evaluations.npz", lambda path: np.savez(path, results=[1.5])),
        ("curves.xlsx", write_workbook),
        ("renamed_workbook.csv", write_workbook),
        ("curves.csv.gz", lambda path: path.write_bytes(gzip.compress(CLEAN.encode()))),
        ("curves.pkl", lambda path: path.write_bytes(pickle.dumps("x", protocol=5)[:2])),
        ("curves.json", lambda path: path.write_text('{"returns": [1, 2]}')),
    ],
)
def test_unsupported_format_is_named(tmp_path, name, write_file):
    write_file(tmp_path / name)
    with pytest.raises(InputError, match=f"{name} has an unsupported format") as error:
        read_results(tmp_path / name)
    assert "UTF-8" not in str(error.value)


def test_workbook_in_a_directory_is_named(tmp_path):
    write_workbook(tmp_path / "curves.xlsx")
    with pytest.raises(InputError, match=r"curves\.xlsx: unsupported format"):
        read_results(tmp_path)


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("td3", Method("td3")),
        ("sac alpha=1e-4 corrected", Method("sac", 0.0001, True)),
        ("ppo alpha=.50 tau=1 activation=relu", Method("ppo", 0.5, settings=(("tau", 1), ("activation", "relu")))),
        ("ppo alpha=0 lr=1e-3", Method("ppo", 0, settings=(("lr", "1e-3"),))),
        ("ppo alpha=0 my idea", Method("ppo", 0, suffix="my idea")),
    ],
)
def test_label_is_parsed_into_a_method(label, expected):
    assert parse_label(label) == expected
