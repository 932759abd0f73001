import numpy as np
import pytest
from PIL import Image, ImageSequence

from jaxevo.problems import swing_up
from jaxevo.problems.animation import BODY_COLOR, Renderer, write_gif
from jaxevo.problems.mujoco_drawing import draw_frames


def locate_body(image):
    """The mean column and row of the pixels in the body's colour, as fractions of the size."""
    rows, columns = np.nonzero(
        np.abs(np.asarray(image.convert("RGB"), int) - BODY_COLOR).max(2) < 30
    )
    return columns.mean() / image.width, rows.mean() / image.height


def test_the_animation_follows_the_episode_to_its_end(tmp_path):
    problem = swing_up(hidden=())
    pushing = [{"weight": np.zeros((5, 1), np.float32), "bias": np.float32([9])}]
    problem.save_animation(tmp_path / "a.gif", pushing, width=200)
    with Image.open(tmp_path / "a.gif") as image:
        assert (image.width, image.info["duration"]) == (200, 40)
        positions = [locate_body(frame) for frame in ImageSequence.Iterator(image)]
    assert 15 < len(positions) < 25
    assert positions[0] == pytest.approx((0.5, 0.69), abs=0.05)  # It hangs from the middle.
    assert positions[-1][0] > 0.75


def test_frames_are_in_real_time_and_stop_at_a_pose_that_is_not_finite(tmp_path):
    def draw_levels(poses, width):
        return [Image.new("L", (8, 8), int(pose)) for pose in poses]

    trajectory = np.where(np.arange(20) < 10, np.arange(20) * 25.0, np.nan)
    write_gif(tmp_path / "a.gif", Renderer(None, draw_levels, 0.01), trajectory, 20, 32)
    with Image.open(tmp_path / "a.gif") as image:
        levels = [frame.convert("L").getpixel((0, 0)) for frame in ImageSequence.Iterator(image)]
        assert (levels, image.info["duration"]) == ([0, 100, 200], 40)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.mp4", {}, r"\.gif"),
        ("missing/a.gif", {}, "no directory"),
        ("a.gif", {"width": 10**6}, "width"),
        ("a.gif", {"seconds": -1}, "seconds"),
    ],
)
def test_invalid_arguments_are_named(tmp_path, name, options, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        swing_up().save_animation(tmp_path / name, None, **options)


@pytest.mark.parametrize("shape", ["sphere", "ellipsoid", "capsule", "cylinder", "box", "mesh"])
def test_each_shape_of_mujoco_is_drawn_at_its_pose(shape):
    mujoco = pytest.importorskip("mujoco")
    attributes = 'mesh="tetrahedron"' if shape == "mesh" else 'size=".3 .2 .1"'
    model = mujoco.MjModel.from_xml_string(f"""
        <mujoco>
          <asset><mesh name="tetrahedron" vertex="0 0 0 .5 0 0 0 .5 0 0 0 .5"/></asset>
          <worldbody>
            <geom type="plane" size="1 1 1"/>
            <body><joint type="slide"/><geom type="{shape}" {attributes}/></body>
          </worldbody>
        </mujoco>""")
    low, high = map(locate_body, draw_frames(model, [{"qpos": [0.5]}, {"qpos": [2.0]}], 64))
    assert low[0] == pytest.approx(high[0], abs=0.01)
    assert high[1] < 0.4 < 0.6 < low[1]
