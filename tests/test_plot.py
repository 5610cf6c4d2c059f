"""Drawing boxes and masks."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure

import jax_ops as jo
from jax_ops import plot
from tests.inputs import assert_close, f32


@pytest.fixture
def axes():
    axes = Figure().add_subplot()
    axes.imshow(np.zeros((40, 60)), extent=(0, 60, 40, 0))
    return axes


def test_detections_are_drawn_without_their_padding_and_names_stay_text(axes):
    found = jo.multiclass_nms(f32([[1, 2, 4, 8], [5, 0, 70, 3]]), f32([[0.5, 0], [0, 0.25]]), 0.5, score_threshold=0.1)
    plot.draw_boxes(axes, found, class_names=[r"$\nothing$", "a_b"])
    axes.figure.savefig(io.BytesIO())
    assert [text.get_text() for text in axes.texts] == ["a_b 0.25", r"$\nothing$ 0.50"]
    assert axes.patches[1].get_xy()[:4].tolist() == [[1, 2], [4, 2], [4, 8], [1, 8]]
    assert (axes.get_xlim(), axes.get_ylim()) == ((0, 60), (40, 0))


def test_a_rotated_box_is_a_polygon(axes):
    plot.draw_boxes(axes, [[10, 20, 8, 2, np.pi / 2], [0] * 5, [np.nan] * 5], color="red")
    (patch,) = axes.patches
    assert_close(np.sort(patch.get_xy()[:4], 0), np.array([[9, 16], [9, 16], [11, 24], [11, 24]]))
    assert patch.get_edgecolor() == (1, 0, 0, 1)
    assert not axes.texts


def test_masks_have_the_colours_of_their_boxes_with_the_first_on_top(axes):
    masks = np.zeros((3, 40, 60), bool)
    masks[0, :2], masks[1, :4], masks[2] = True, True, True
    plot.draw_masks(axes, masks, labels=[3, 4, -1], alpha=1)
    plot.draw_boxes(axes, np.ones((2, 4)), labels=[4, 3])
    tint = np.asarray(axes.images[1].get_array())[:, 0]
    assert_close(tint[[0, 3, 5]], np.array([patch.get_edgecolor() for patch in axes.patches] + [(0, 0, 0, 0)]))


def test_errors_name_the_argument(axes):
    with pytest.raises(ValueError, match=r"^draw_boxes: boxes must .* found\[0\]"):
        plot.draw_boxes(axes, np.ones((2, 3, 4)))
    with pytest.raises(ValueError, match=r"^draw_boxes: class_names must have an entry for the label 2"):
        plot.draw_boxes(axes, np.ones((1, 4)), labels=[2], class_names=["a"])
    with pytest.raises(ValueError, match=r"^draw_masks: masks must be bool"):
        plot.draw_masks(axes, np.ones((1, 4, 4)))


@pytest.mark.filterwarnings("error")
def test_each_style_of_a_polygon_takes_effect():
    axes = Figure().add_subplot()
    plot.draw_boxes(axes, [[0, 0, 4, 2]], labels=[1], edgecolor="red", lw=3)
    plot.draw_boxes(axes, [[0, 0, 4, 2]], fc="blue")
    outlined, filled = axes.patches
    assert (outlined.get_edgecolor(), outlined.get_linewidth(), outlined.get_fill()) == ((1, 0, 0, 1), 3, False)
    assert axes.texts[0].get_bbox_patch().get_facecolor() == (1, 0, 0, 1)
    assert filled.get_facecolor() == (0, 0, 1, 1)


def test_y_points_down_without_an_image():
    axes = Figure().add_subplot()
    for _ in range(2):
        plot.draw_boxes(axes, [[0, 0, 4, 20]])
        assert axes.get_ylim()[0] >= 20 and axes.get_ylim()[1] <= 0
