import numpy as np
import pytest
import torch
import transformers
from helpers import VARIANTS, WIDTH, tiny_model, tiny_processor, write_table
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

import hf_mcan
from hf_mcan import Regions

CORNERS = [(0, 0), (0, 1), (1, 0), (1, 1)]  # (row, column)


def corner_picture(row, column, colour, random):
    pixels = random.normal(128, 10, (40, 120, 3))
    pixels[row * 20 + 2 : row * 20 + 18, column * 60 + 6 : column * 60 + 54] = {
        "red": (255, 0, 0),
        "blue": (0, 0, 255),
    }[colour]
    return Image.fromarray(pixels.astype(np.uint8))


def test_the_drawn_weight_is_on_the_corner_that_decides(tmp_path):
    # Without transformer layers to speak of, a cell's features are its own pixels'.
    vision = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8, layerscale_value=0.0
    )
    transformers.Dinov2Model(vision).save_pretrained(tmp_path / "encoder")
    random, rows = np.random.default_rng(0), []
    for number in range(96):
        colour = ["red", "blue"][number // 4 % 2]
        corner_picture(*CORNERS[number % 4], colour, random).save(tmp_path / f"{number}.png")
        rows.append({"image": f"{number}.png", "question": "what colour", "answer": colour})
    options = {"model": "butd", "grid": 2, "text_encoder": "none", "settings": {"final_fit": False}}
    hf_mcan.train(write_table(tmp_path / "a.csv", rows), tmp_path / "model", encoder=tmp_path / "encoder", **options)

    for corner in [(0, 1), (1, 0)]:
        explanation = hf_mcan.explain(tmp_path / "model", corner_picture(*corner, "red", random), "what colour")
        explanation.picture = Image.new("RGB", (120, 40))  # on black, only the drawn weight is bright
        (canvas := FigureCanvasAgg(figure := explanation.plot())).draw()
        left, bottom, right, top = figure.axes[0].get_window_extent().extents.round().astype(int)
        drawn = np.asarray(canvas.buffer_rgba())[::-1][bottom:top, left:right, :3][::-1].sum(-1)
        height, width = drawn.shape
        quarters = [drawn[height * (1 + 2 * row) // 4, width * (1 + 2 * column) // 4] for row, column in CORNERS]
        assert explanation.answers[0]["answer"] == "red" and CORNERS[np.argmax(quarters)] == corner
        assert width / height == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_family_draws_words_and_detected_boxes(name):
    vqa = transformers.pipeline("vqa", model=tiny_model(name), processor=tiny_processor())
    regions = Regions(torch.randn(2, WIDTH), [[0.5, 0, 1, 0.25], [0.5, 0, 1, 0.25]])
    explanation = hf_mcan.explain(vqa, Image.new("RGB", (200, 80)), "w1 w2 w3", regions=regions)
    assert explanation.words == ["w1", "w2", "w3"] and explanation.word_weights.shape == (3,)
    assert [box.get_bbox().bounds for box in explanation.plot().axes[0].patches] == [(100, 0, 100, 20)] * 2


def test_one_layers_head_is_drawn_with_its_labels():
    vqa = transformers.pipeline("vqa", model=tiny_model("mcan", num_hidden_layers=2), processor=tiny_processor())
    explanation = hf_mcan.explain(vqa, None, "w1 w2 w3", regions=torch.randn(2, WIDTH))
    panels = {axes.get_title(): axes for axes in explanation.plot(layer=1, head=2).axes}
    guided = panels["Regions attend to words"]
    np.testing.assert_array_equal(guided.images[0].get_array(), explanation.maps["cross_attentions"][1, 2])
    assert [[one.get_text() for one in side] for side in (guided.get_xticklabels(), guided.get_yticklabels())] == [
        ["w1", "w2", "w3"],
        ["0", "1"],
    ]
    assert {"Words attend to words", "Regions attend to regions"} < panels.keys()
