"""Write the frames of an episode as a GIF. Nothing here needs a display or OpenGL."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from jaxevo.common.atomic_files import replace_file

BACKGROUND_COLOR = (246, 247, 249)
BODY_COLOR = (232, 133, 58)
SCENERY_COLOR = (128, 140, 156)
SUPERSAMPLING = 2  # Pillow does not antialias, so a renderer draws larger frames.

_MIN_FRAME_SECONDS = 0.04
_PALETTE_SIZE = 32
_PALETTE_FRAMES = 8


class Renderer(NamedTuple):
    """How to draw an environment.

    Attributes:
        capture_pose: `(observation, state) -> pose`, the arrays that a frame depends on.
        draw_frames: `(poses, width) -> images`. Those of another width are resized.
        step_seconds: The duration of a step.
    """

    capture_pose: Callable[[Any, Any], Any]
    draw_frames: Callable[[Sequence[Any], int], Iterable[Image.Image]]
    step_seconds: float


def write_gif(path: Path, renderer: Renderer, trajectory: Any, length: int, width: int) -> None:
    """Draw the first `length` of the stacked poses in real time, up to one that is not finite."""
    stride = math.ceil(round(_MIN_FRAME_SECONDS / renderer.step_seconds, 3))
    trajectory, poses = jax.device_get(trajectory), []
    for index in range(0, length, max(stride, 1)):
        pose = jax.tree.map(lambda leaf, index=index: leaf[index], trajectory)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(pose)):
            break
        poses.append(pose)
    if not poses:
        raise ValueError("the environment's first state is not finite, so there is nothing to draw")
    frames = [_resize_frame(frame, width) for frame in renderer.draw_frames(poses, width)]
    # One small palette keeps the file small, and its colours steady.
    samples = np.concatenate(
        [*map(np.asarray, frames[:: math.ceil(len(frames) / _PALETTE_FRAMES)])]
    )
    palette = Image.fromarray(samples).quantize(_PALETTE_SIZE, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    duration = round(1000 * max(stride, 1) * renderer.step_seconds, -1)
    with replace_file(path) as temporary_path:
        first.save(temporary_path, "GIF", append_images=rest, duration=duration, loop=0)


def _resize_frame(frame: Image.Image, width: int) -> Image.Image:
    height = round(width * frame.height / frame.width)
    return frame.convert("RGB").resize((width, height), Image.Resampling.BOX)
