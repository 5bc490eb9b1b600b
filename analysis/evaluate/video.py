"""Record an environment to a video file, with or without a display."""

import contextlib
import ctypes.util
import math
import mmap
import os
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from .. import InputError

if TYPE_CHECKING:
    import gymnasium as gym

DEFAULT_NAME = "video.mp4"
MAX_FPS = 50  # some environments run at 500 steps a second, and software rendering is slow


def configure_renderer() -> None:
    """Without a display, render in software. MuJoCo reads the setting on import, so call this first."""
    if sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        return
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    for backend, library in {"osmesa": "OSMesa", "egl": "EGL"}.items():
        if ctypes.util.find_library(library):
            os.environ.setdefault("MUJOCO_GL", backend)


def format_signature(path: Path) -> str:
    """The metadata comment of our videos. It depends on the name, because an edited copy keeps the comment."""
    return f"bivwac-evaluate-{zlib.crc32(os.fsencode(path.name)):08x}"


def has_signature(path: Path) -> bool:
    if not (path.is_file() and path.stat().st_size):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.rfind(format_signature(path).encode()) >= 0


def validate_video_path(path: Path, policy_path: Path) -> None:
    """Reject a path that holds anything but a video of ours. A run's default video counts as one."""
    if path.suffix.lower() != ".mp4":
        raise InputError(f"--video-path must end in .mp4, not {path.name}")
    if files := [parent for parent in path.parents if parent.is_file()]:
        raise InputError(f"--video-path {path} cannot be written: {files[0]} is a file")
    is_beside_policy = path.parent.resolve() == policy_path.parent.resolve()
    is_default = path.name == DEFAULT_NAME and is_beside_policy and path.with_name("config.json").exists()
    is_replaceable = path.is_file() and not path.is_symlink() and (is_default or has_signature(path))
    if os.path.lexists(path) and not is_replaceable:
        raise InputError(f"{path} exists and was not written by evaluate; remove it, or choose another --video-path")


@contextlib.contextmanager
def open_recorder(env: "gym.Env", path: Path) -> Iterator[Callable[[int], None]]:
    """A function to call before each step, with the step's index. `path` is replaced once the video is complete."""
    import imageio.v2 as imageio
    import numpy as np

    try:
        frame = env.render()
    except Exception as error:
        hint = "Without a display, MuJoCo needs Debian's libosmesa6 and the classic environments need pygame-ce."
        raise InputError(f"cannot render the environment: {error}\n{hint}") from None
    if frame is None:
        raise InputError("the environment renders no frames, so there can be no video")
    fps = env.metadata.get("render_fps") or 30
    stride = math.ceil(fps / MAX_FPS)  # the video plays in real time
    metadata = ["-metadata", f"comment={format_signature(path)}"]
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".video-") as directory:
        temporary_path = Path(directory, DEFAULT_NAME)
        with (
            imageio.get_writer(temporary_path, fps=fps / stride, macro_block_size=2, output_params=metadata) as writer,
            tqdm(desc="Recording", unit=" frames", disable=None, leave=False) as bar,
        ):

            def record_frame(step: int) -> None:
                if step % stride == 0:
                    writer.append_data(np.asarray(env.render()))
                    bar.update()

            yield record_frame
        temporary_path.replace(path)
