"""Replace an earlier report, of this version or of the release that kept no manifest."""

import re
from pathlib import Path

from ..output import OutputDirectory

TITLE = "# BiVWAC report"
PAGE_NAME = "report.md"
TABLE_NAMES = ("summary.csv", "aggregate.csv", "scores.csv", "table.tex")
REPORT_DPI = 130
FIGURE_KINDS = "scores|sensitivity|learning_curves|episode_lengths|critic_errors|critic_delta|gradient_cosine"
# A generated page has a caption about intervals under each of its figures. A line that the user has added does not.
CAPTIONED_FIGURE = re.compile(rf"^!\[\]\(((?:{FIGURE_KINDS})[\w.-]*)\.png\)\n\n.*95% intervals\.$", re.MULTILINE)


def is_generated_figure(path: Path, dpi: int) -> bool:
    """Whether a file has the metadata that our commands' figures have."""
    if path.suffix == ".pdf":
        content = path.read_bytes()
        return b"Matplotlib" in content and b"/CreationDate" not in content
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(path) as image:
            return image.info.get("Software", "").startswith("Matplotlib") and round(image.info["dpi"][0]) == dpi
    except (UnidentifiedImageError, KeyError):
        return False


class ReportDirectory(OutputDirectory):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory, "report", self.is_earlier_output)
        page_path = directory / PAGE_NAME
        page = page_path.read_text(encoding="utf-8-sig", errors="replace") if page_path.is_file() else ""
        self.has_page = page.startswith(TITLE) or (PAGE_NAME in self.digests and TITLE in page)
        self.page = page
        self.unlisted_names = set()
        if self.has_page and not self.digests:
            figure_names = (stem + suffix for stem in CAPTIONED_FIGURE.findall(page) for suffix in (".png", ".pdf"))
            self.unlisted_names = {*TABLE_NAMES, *figure_names}
        self.check_writable(TABLE_NAMES if self.has_page else (PAGE_NAME, *TABLE_NAMES))

    def is_earlier_output(self, path: Path) -> bool:
        return path.name in self.unlisted_names and (path.name in TABLE_NAMES or is_generated_figure(path, REPORT_DPI))

    def replace_report(self, files: dict[str, bytes]) -> list[Path]:
        """Returns the backups of the earlier report's files that may hold the user's edits."""
        if self.unlisted_names:  # a figure that this report draws too was the earlier one's, whatever its caption now
            self.unlisted_names |= {name for name in files if f"]({Path(name).stem}.png)" in self.page}
        earlier_names = self.unlisted_names | ({PAGE_NAME} if self.has_page else set())
        edited_names = {
            name for name in earlier_names if (self.directory / name).exists() and not self.is_own_file(name)
        }
        self.check_writable(set(files) - edited_names)
        backups = [self.back_up_file(name) for name in sorted(edited_names & set(files))]
        # The figures of runs that are no longer included must not remain.
        self.write_files(files, [name for name in {*self.digests, *self.unlisted_names} if Path(name).name == name])
        return backups
