"""Draw a MuJoCo model with Pillow: each geom is its convex outline, in an orthographic view."""

import itertools
import math
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy.spatial import ConvexHull

from jaxevo.problems.animation import BACKGROUND_COLOR, BODY_COLOR, SCENERY_COLOR, SUPERSAMPLING

_GRID_COLOR = (208, 213, 221)
_SHADOW_COLOR = (218, 222, 228)
_OUTLINE_COLOR = (70, 52, 40)
_ASPECT_RATIO = 4 / 3
_AZIMUTH = math.radians(20)
_SIDE_ELEVATION, _TOP_ELEVATION = math.radians(22), math.radians(60)
_MIN_TRAVEL = 1.0  # in metres, for the camera to follow
_VISIBLE_GROUPS = 3  # as in MuJoCo's viewer


class _Camera(NamedTuple):
    axes: np.ndarray  # The rows point right, down and away from the viewer.
    target: np.ndarray
    pixels_per_metre: float
    size: tuple[int, int]

    def project_points(self, points: np.ndarray) -> np.ndarray:
        offsets = (points - self.target) @ self.axes[:2].T
        return offsets * self.pixels_per_metre + np.divide(self.size, 2)


def draw_frames(model: Any, poses: Sequence[dict[str, Any]], width: int) -> Iterator[Image.Image]:
    """One image for each pose, which has `qpos` and other inputs of MuJoCo's kinematics."""
    mujoco = import_module("mujoco")
    data, frames = mujoco.MjData(model), []
    shapes = {
        index: points
        for index in range(model.ngeom)
        if model.geom_group[index] < _VISIBLE_GROUPS and model.geom_rgba[index, 3] > 0
        if (points := _sample_surface(mujoco, model, index)) is not None
    }
    for pose in poses:
        for name, value in pose.items():
            getattr(data, name)[:] = value
        mujoco.mj_kinematics(model, data)
        rotations = data.geom_xmat.reshape(-1, 3, 3)
        frames.append([x @ rotations[i].T + data.geom_xpos[i] for i, x in shapes.items()])
    is_level = data.geom_xmat[:, 8] > 0.99
    is_floor = (model.geom_type == int(mujoco.mjtGeom.mjGEOM_PLANE)) & is_level
    floor_height = data.geom_xpos[is_floor, 2].min() if is_floor.any() else None
    is_moving = [model.body_weldid[model.geom_bodyid[index]] != 0 for index in shapes]
    bodies = np.array([np.concatenate([*itertools.compress(x, is_moving)]) for x in frames])
    cameras = _plan_cameras(bodies, SUPERSAMPLING * width)
    for geoms, camera in zip(frames, cameras, strict=True):
        yield _draw_scene(geoms, is_moving, floor_height, camera)


def _sample_surface(mujoco: Any, model: Any, index: int) -> np.ndarray | None:
    """Points in a geom's own frame whose convex hull is its shape. None for terrain."""
    size = model.geom_size[index]
    longitude, latitude = np.meshgrid(np.linspace(0, 2 * np.pi, 21), np.linspace(-1.5, 1.5, 12))
    circle = np.stack([np.cos(longitude), np.sin(longitude), 0 * longitude], -1).reshape(-1, 3)
    latitude = latitude.reshape(-1, 1)
    sphere = circle * np.cos(latitude) + np.sin(latitude) * [0, 0, 1]
    ends = np.sign(latitude) * [0, 0, size[1]]
    match mujoco.mjtGeom(int(model.geom_type[index])).name.removeprefix("mjGEOM_"):
        case "SPHERE":
            return sphere * size[0]
        case "ELLIPSOID":
            return sphere * size
        case "CAPSULE":
            return sphere * size[0] + ends
        case "CYLINDER":
            return circle * size[0] + ends
        case "BOX":
            return np.array([*itertools.product((-1, 1), repeat=3)]) * size
        case "MESH":
            mesh = model.geom_dataid[index]
            vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
            hull = _find_hull(vertices)
            return hull[:: math.ceil(len(hull) / len(sphere))]
        case _:
            return None


def _find_hull(points: np.ndarray) -> np.ndarray:
    """The vertices of the convex hull, in order if it is plane. QJ admits flat input."""
    return points[ConvexHull(points, qhull_options="QJ").vertices]


def _plan_cameras(bodies: np.ndarray, width: int) -> list[_Camera]:
    """For points of shape (frames, points, 3): a camera that follows them if they travel."""
    low, high = bodies.min(axis=1), bodies.max(axis=1)
    body_size, total_size = np.median(high - low, axis=0), high.max(axis=0) - low.min(axis=0)
    is_flat = total_size[2] < 0.25 * body_size.max()
    elevation = _TOP_ELEVATION if is_flat else _SIDE_ELEVATION
    right = np.array([math.cos(_AZIMUTH), math.sin(_AZIMUTH), 0])
    away = math.cos(elevation) * np.cross([0, 0, 1], right) - [0, 0, math.sin(elevation)]
    axes = np.stack([right, np.cross(away, right), away])

    targets = np.tile((high.max(axis=0) + low.min(axis=0)) / 2, (len(bodies), 1))
    if total_size[:2].max() > max(3 * body_size.max(), _MIN_TRAVEL):
        targets[:, :2] = bodies.mean(axis=1)[:, :2]
    extent = np.abs((bodies - targets[:, None]) @ axes[:2].T).max(axis=(0, 1))
    size = width, round(width / _ASPECT_RATIO)
    scale = float(np.min(0.4 * np.divide(size, extent)))
    return [_Camera(axes, target, scale, size) for target in targets]


def _draw_scene(
    geoms: list[np.ndarray], is_moving: list[bool], floor_height: float | None, camera: _Camera
) -> Image.Image:
    image = Image.new("RGB", camera.size, BACKGROUND_COLOR)
    canvas = ImageDraw.Draw(image)

    def draw_hull(points: np.ndarray, *colors: Any) -> None:
        outline = _find_hull(camera.project_points(points)).ravel().tolist()
        canvas.polygon(outline, *colors, width=SUPERSAMPLING)

    if floor_height is not None:
        for line in _list_grid_lines(floor_height, camera):
            canvas.line(camera.project_points(line).ravel().tolist(), _GRID_COLOR, SUPERSAMPLING)
        for points in itertools.compress(geoms, is_moving):
            draw_hull(points * [1, 1, 0] + [0, 0, floor_height], _SHADOW_COLOR)
    # The scenery is behind the bodies, and each from far to near.
    depths = [points.mean(axis=0) @ camera.axes[2] for points in geoms]
    for index in np.lexsort([np.negative(depths), is_moving]):
        draw_hull(geoms[index], BODY_COLOR if is_moving[index] else SCENERY_COLOR, _OUTLINE_COLOR)
    return image


def _list_grid_lines(height: float, camera: _Camera) -> Iterator[np.ndarray]:
    """The ends of the floor's lines around the camera's target."""
    spacing = 2.0 ** round(math.log2(camera.size[0] / camera.pixels_per_metre / 3))
    origin = np.append(np.round(camera.target[:2] / spacing) * spacing, height)
    for offset in range(-12, 13):
        yield origin + spacing * np.array([[offset, -12, 0], [offset, 12, 0]])
        yield origin + spacing * np.array([[-12, offset, 0], [12, offset, 0]])
