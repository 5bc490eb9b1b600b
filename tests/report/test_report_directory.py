"""A report removes or replaces only the files that it wrote."""

import pytest
from analysis_helpers import write_scores
from matplotlib.figure import Figure

from analysis import output
from analysis.__main__ import main
from analysis.report import figures


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_report(tmp_path, out, monkeypatch):
    def create_figure(results, summary):  # an empty figure, which renders much faster than the real ones
        (method,) = results.methods.values()
        yield f"scores_{method.algorithm}", Figure(figsize=(1, 1)), "Scores. Bars are 95% intervals."

    def run(algorithm, score=1):
        write_scores(tmp_path / "runs.csv", {(f"{algorithm} alpha=0", "e"): [score]})
        return main(["report", str(tmp_path), "--out", str(out)])

    monkeypatch.setattr(figures, "draw_figures", create_figure)
    return run


@pytest.fixture(params=["current", "released"])
def earlier_report(request, run_report, out):
    assert run_report("ppo") == 0
    if request.param == "released":
        (out / ".bivwac-report.json").unlink()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_second_report_replaces_the_first_and_does_not_read_it(earlier_report, run_report, out, capsys):
    assert run_report("ppo", score=2) == 0
    assert run_report("sac") == 0
    assert "Skipped" not in capsys.readouterr().err
    assert {path.name for path in out.glob("scores_*")} == {"scores_sac.png", "scores_sac.pdf"}
    assert "sac" in (out / "summary.csv").read_text()


@pytest.mark.parametrize("stem", ["mine", "scores_mine"])
def test_figure_that_the_user_linked_is_kept(earlier_report, run_report, out, stem):
    for suffix in (".png", ".pdf"):
        (out / f"{stem}{suffix}").write_bytes((out / f"scores_ppo{suffix}").read_bytes())
    with (out / "report.md").open("a") as file:
        file.write(f"\n![]({stem}.png)\n\nMy own remark.\n")
    assert run_report("sac") == 0
    assert {f"{stem}.png", f"{stem}.pdf"} <= set(read_files(out))
    assert "My own remark." in (out / "report.md.~1~").read_text(encoding="utf-8")


def test_obsolete_figure_that_the_user_replaced_is_kept(earlier_report, run_report, out):
    (out / "scores_ppo.png").write_text("mine")
    assert run_report("sac") == 0
    assert (out / "scores_ppo.png").read_text() == "mine"
    assert not (out / "scores_ppo.pdf").exists()


@pytest.mark.parametrize("name", ["scores_ppo.png", "scores_ppo.pdf", "report.md", "table.tex", "summary.csv"])
@pytest.mark.parametrize("earlier_algorithm", [None, "ppo", "sac"])
def test_user_file_is_not_overwritten(run_report, out, capsys, name, earlier_algorithm):
    out.mkdir()
    if earlier_algorithm:
        assert run_report(earlier_algorithm) == 0
    (out / name).write_text("mine")
    expected = read_files(out)
    assert run_report("ppo", score=2) == 2
    assert name in capsys.readouterr().err
    assert read_files(out) == expected


def test_link_is_not_followed(run_report, tmp_path, out):
    out.mkdir()
    (out / "scores_ppo.png").symlink_to(tmp_path / "paper.png")
    assert run_report("ppo") == 2
    assert not (tmp_path / "paper.png").exists()


def test_interrupted_report_can_be_repeated(earlier_report, run_report, monkeypatch):
    write_atomically = output.write_atomically

    def interrupt_at_summary(path, content):
        if path.name == "summary.csv":
            raise KeyboardInterrupt
        write_atomically(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(output, "write_atomically", interrupt_at_summary)
        assert run_report("sac", score=2) == 130
    assert run_report("ppo", score=3) == 0


def test_figure_whose_caption_the_user_edited_is_replaced(earlier_report, run_report, out):
    page = out / "report.md"
    page.write_text(page.read_text(encoding="utf-8").replace("Scores. Bars", "My caption.\n\nBars"), encoding="utf-8")
    assert run_report("ppo", score=2) == 0
