import shutil
import subprocess
from xml.etree import ElementTree

import pandas as pd
import pytest
from analysis_helpers import read_results, write_run, write_scores
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from analysis.__main__ import main
from analysis.report import csv_tables, latex, markup, tables
from analysis.results.summary import summarize_results

SPECIAL_NAMES = ["=1+1", "a|b", "$x_1$ & 5% \\", "<b>", "_hidden", "[*] é λ 方法"]
PAPER_MEANS = {  # the means at α = 0.5, 0 and 1e-4
    "Ant-v4": (3722, 4918, 5411),
    "HalfCheetah-v4": (9980, 10788, 10401),
    "Hopper-v4": (2673, 5, 2412),
    "Humanoid-v4": (5137, 7513, 6593),
    "Walker2d-v4": (4134, 119, 4107),
}


def render_markdown(markdown):
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)
    return ElementTree.fromstring(f"<body>{html}</body>")


def create_table(*paths, **options):
    loaded = read_results(*paths, **options)
    ((grid, _),) = tables.create_score_tables(loaded, summarize_results(loaded))
    return {row[0]: list(row[1:]) for row in grid}


def test_paper_means_give_the_paper_improvements(tmp_path):
    for env, means in PAPER_MEANS.items():
        cells = {(f"sac alpha={alpha}", env): [mean] for alpha, mean in zip((0.5, 0, 1e-4), means, strict=True)}
        write_scores(tmp_path / f"{env}.csv", cells, step=2_000_000 if env == "Humanoid-v4" else 1_000_000)
    table = create_table(tmp_path)
    assert table["Environment"] == [
        "sac alpha=0.5",
        "published",
        "sac alpha=0",
        "published",
        "sac alpha=0.0001",
        "published",
    ]
    assert table["Ant-v4"] == ["3722", "3722 ± 902", "4918 (+32%)‡", "4918 ± 1027", "5411 (+45%)‡", "5411 ± 577"]
    assert table["Mean improvement"] == ["", "", "-22.09%‡", "-22.09%", "+13.50%‡", "+13.5%"]


@pytest.mark.parametrize(
    ("method", "env", "step", "is_shown"),
    [
        ("sac alpha=0", "Ant-v4", 999_400, True),
        ("sac alpha=0", "Ant-v4", 500_000, False),
        ("sac alpha=0", "Ant-v5", 1_000_000, False),
        ("sac alpha=0", "Humanoid-v4", 1_000_000, False),
        ("sac alpha=0 corrected", "Ant-v4", 1_000_000, False),
        ("sac alpha=0.5 final_alpha=0.01", "Ant-v4", 1_000_000, False),
        ("ppo alpha=0", "Ant-v4", 1_000_000, False),
    ],
)
def test_published_scores_appear_only_for_the_same_experiment(tmp_path, method, env, step, is_shown):
    table = create_table(write_scores(tmp_path / "runs.csv", {(method, env): [1]}, step))
    assert ("published" in table["Environment"]) is is_shown


@pytest.fixture(scope="module")
def special_report(tmp_path_factory):
    """A report on methods whose names are syntax in Markdown, LaTeX, matplotlib or a spreadsheet."""
    directory = tmp_path_factory.mktemp("special_report")
    path = write_scores(directory / "runs.csv", {(name, "$e$"): [-1, -2, -3] for name in SPECIAL_NAMES})
    assert main(["report", str(path), "--out", str(directory / "out"), "--baseline", "<b>"]) == 0
    return directory / "out"


def test_names_stay_text_in_markdown(special_report):
    page = render_markdown((special_report / "report.md").read_text(encoding="utf-8"))
    assert sorted(cell.text for cell in page.find("table").iter("th")) == sorted(["Environment", *SPECIAL_NAMES])
    assert page.find(".//b") is None
    assert any("between a|b and <b> is within the noise" in item.text for item in page.iter("li"))


def test_names_stay_text_in_csv(special_report):
    for name in ("summary.csv", "aggregate.csv", "scores.csv"):
        assert set(pd.read_csv(special_report / name)["method"]) == {"'=1+1", *SPECIAL_NAMES[1:]}
    assert set(pd.read_csv(special_report / "summary.csv")["mean"]) == {-2}


def test_names_stay_text_in_latex(special_report):
    source = (special_report / "table.tex").read_text(encoding="utf-8")
    for escaped in (r"a\textbar{}b", r"\$x\_1\$ \& 5\% \textbackslash{}", r"\textless{}b\textgreater{}"):
        assert escaped in source
    assert source.isascii()
    assert r"\'{e} $\lambda$ {[U+65B9]}{[U+6CD5]}" in source
    assert "code points" in (special_report / "report.md").read_text(encoding="utf-8")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_without_packages(special_report):
    characters = "".join(map(chr, [*range(1, 0x250), *range(0x370, 0x460), *range(0x2010, 0x2030), 0x1F600]))
    grid = [[character] for character in characters + "".join(latex.REPLACEMENTS)]
    (special_report / "characters.tex").write_text(latex.format_table(grid, "caption"))
    document = r"\documentclass{article}\begin{document}\input{table.tex}\input{characters.tex}\end{document}"
    command = ["pdflatex", "-halt-on-error", "-draftmode", document]
    process = subprocess.run(command, cwd=special_report, capture_output=True, text=True, timeout=60)
    assert process.returncode == 0, process.stdout


def test_report_names_its_interval_methods(special_report):
    page = (special_report / "report.md").read_text(encoding="utf-8")
    assert [name for name in ("Student", "Welch", "Fieller", "Delta method", "bootstrap") if name not in page] == []


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.text("a1_*|\\`<>&[]()!~$#;+-. ", min_size=1, max_size=8).filter(lambda name: name.split() == [name]))
def test_any_text_survives_markdown(name):
    (cell,) = render_markdown(markup.format_markdown_table([["Method"], [name]])).iter("td")
    assert (cell.text, len(cell)) == (name, 0)
    (item,) = render_markdown(f"- {markup.escape_markdown(name)} end").iter("li")
    assert (item.text, len(item)) == (f"{name} end", 0)


def test_many_methods_are_listed_down(tmp_path):
    cells = {(f"ppo alpha={alpha / 10}", "e"): [alpha] for alpha in range(1, 10)}
    table = create_table(write_scores(tmp_path / "runs.csv", cells))
    assert (table["Method"], table["ppo alpha=0.8"]) == (["e"], ["8 (+60%)‡"])


def test_csv_tables_have_a_column_per_varied_setting(tmp_path):
    for index, (alpha, batch_size) in enumerate([(0.5, 64), (0.5, 1024), (0.1, 64)]):
        write_run(tmp_path / str(index), [index], alpha=alpha, batch_size=batch_size, log_std_init=-index, tau=0.1)
    write_run(tmp_path / "other", [3], algorithm="ppo", exp_name="-wide", device="cuda")
    loaded = read_results(tmp_path)
    frames = csv_tables.create_csv_tables(loaded, summarize_results(loaded))
    for name in ("summary.csv", "scores.csv"):
        header, *rows = markup.encode_csv(frames[name]).decode().splitlines()
        assert header.endswith(",algorithm,alpha,batch_size,exp_name,log_std_init")
        expected = ["ppo,0.5,,'-wide,", "sac,0.1,64,,-2", "sac,0.5,64,,0", "sac,0.5,1024,,-1"]
        assert [",".join(row.split(",")[-5:]) for row in rows] == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "missing does not exist"),
        (["empty"], "found no run"),
        (["live"], "--include-unfinished"),
        (["scores.csv", "--window", "0"], "--window"),
        (["scores.csv", "--at-step", "0"], "--at-step must be"),
        (["scores.csv", "--at-step", "2000000"], "smaller --at-step"),
        (["scores.csv", "--score", "evaluation"], "evaluate --snapshots"),
        (["scores.csv", "--ignore-settings", "gama"], "no run has the setting 'gama'"),
        (["scores.csv", "--out", "scores.csv/report"], "scores.csv is a file"),
        (["scores.csv", "--baseline", "td3"], "none of the methods: 'm'"),
        (["scores.csv", "--out", "."], "would overwrite"),
        (["scores.csv", "--out", "scores.csv"], "not a directory"),
    ],
)
def test_invalid_input_is_rejected_before_anything_is_written(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    write_run(tmp_path / "live", finished=False)
    write_scores(tmp_path / "scores.csv", {("m", "e"): [1]})
    assert main(["report", *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"empty", "live", "scores.csv"}
