"""The output directory of `lesson` and `visits`, which draw the figures of the docs."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..output import OutputDirectory
from ..report.output import is_generated_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DOCS_DPI = 90
RETURNS_TABLE, VALUES_TABLE, SPARSE_TABLE = "lesson_hopper.csv", "lesson_hopper_values.csv", "sparse_runs.csv"
CSV_PREFIXES = {
    RETURNS_TABLE: b"method,env,seed,step,return\nsac alpha=",
    VALUES_TABLE: b"method,env,seed,step,value\nsac alpha=",
    SPARSE_TABLE: b"method,env,seed,score,first_goal_step,goal_episodes,goal_rate,cells_visited\ntrpo alpha=",
}


def is_study_output(path: Path) -> bool:
    """Recognises the files in docs/, and those of the release that kept no manifest."""
    if path.name in CSV_PREFIXES:
        return path.read_bytes().startswith(CSV_PREFIXES[path.name])
    return is_generated_figure(path, DOCS_DPI)


class StudyDirectory(OutputDirectory):
    """Figures go to figures/, and tables to results/."""

    def __init__(self, directory: Path, command: str, figure_names: list[str], table_names: list[str]) -> None:
        super().__init__(directory, command, is_study_output)
        self.check_writable([*(f"figures/{name}.png" for name in figure_names), *(f"results/{n}" for n in table_names)])

    def write_figure(self, name: str, figure: "Figure") -> None:
        from ..report.plotting import render_png

        self.write_files({f"figures/{name}.png": render_png(figure, DOCS_DPI)})
        print(f"Wrote {self.directory / 'figures' / name}.png")

    def write_tables(self, tables: dict[str, bytes]) -> None:
        self.write_files({f"results/{name}": content for name, content in tables.items()})
