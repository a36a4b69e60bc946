from pathlib import Path

import matplotlib.font_manager
import numpy as np
import pytest
import torch
import transformers
from helpers import VARIANTS, WIDTH, tiny_model, tiny_processor, write_table
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

import hf_mcan
from hf_mcan import Regions
from hf_mcan.answering.levels import written_words
from hf_mcan.answering.overlay import overlay
from hf_mcan.processing.question_encoder import QuestionEncoder

CORNERS = [(0, 0), (0, 1), (1, 0), (1, 1)]  # (row, column)


def corner_picture(row, column, colour, random):
    pixels = random.normal(128, 10, (40, 120, 3))
    pixels[row * 20 + 2 : row * 20 + 18, column * 60 + 6 : column * 60 + 54] = {
        "red": (255, 0, 0),
        "blue": (0, 0, 255),
    }[colour]
    return Image.fromarray(pixels.astype(np.uint8))


def test_the_heatmap_is_on_the_corner_that_decides(tmp_path):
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
        assert explanation.heatmap.shape == (40, 120)
        explanation.picture = Image.new("RGB", (120, 40), "grey")
        (canvas := FigureCanvasAgg(figure := explanation.plot())).draw()
        left, bottom, right, top = figure.axes[0].get_window_extent().extents.round().astype(int)
        drawn = np.asarray(canvas.buffer_rgba())[::-1][bottom:top, left:right, :3][::-1].sum(-1)
        height, width = drawn.shape
        quarters = [drawn[height * (1 + 2 * row) // 4, width * (1 + 2 * column) // 4] for row, column in CORNERS]
        assert explanation.answers[0]["answer"] == "red" and CORNERS[np.argmax(quarters)] == corner
        np.testing.assert_array_equal(explanation.levels[""].heat.ravel(), explanation.region_weights[:4])
        assert width / height == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_familys_evidence_lies_at_its_regions(name):
    vqa = transformers.pipeline("vqa", model=tiny_model(name), processor=tiny_processor())
    regions = Regions(torch.randn(2, WIDTH), [[0.8, 0, 1, 0.2], [0.8, 0, 1, 0.2]])
    explanation = hf_mcan.explain(vqa, Image.new("RGB", (200, 80)), "w1 w2 w3", regions=regions)
    assert explanation.words == ["w1", "w2", "w3"] and explanation.word_weights.shape == (3,)
    row, column = np.unravel_index(abs(explanation.heatmap).argmax(), (80, 200))
    assert row < 20 and column >= 150 and [word for word, _ in explanation.word_evidence] == explanation.words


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


@pytest.mark.parametrize("ground", ["black", "white", "yellow"])
def test_the_hottest_place_stands_out_on_any_picture(ground):
    drawn = np.asarray(overlay(Image.new("RGB", (90, 30), ground), np.array([[0.0, 0.05, 0.9]]))).astype(int)
    assert np.ptp(drawn[15, 5]) == 0 and np.ptp(drawn[15, 80]) > 100


def test_evidence_that_comes_through_the_word_states_shows_too(pretrained, monkeypatch):
    def encode(self, patches, questions):  # how light the top left is, if the question says "it"
        return [np.full((9, 16), patches[0].mean() / 255 * ("it" in one), np.float32) for one in questions]

    def from_the_word_states(model, _, inputs, output):
        output.logits = torch.zeros_like(output.logits)
        output.logits[:, 0] = 20 * inputs["text_feats"][:, 0, 0] - 2
        return output

    def top_left(self, pixels):
        return torch.tensor(np.stack(pixels))[:, :50, :50].float().mean((1, 2, 3))[:, None, None].expand(-1, 50, 16)

    monkeypatch.setattr(QuestionEncoder, "encode_images", top_left)
    monkeypatch.setattr(QuestionEncoder, "encode_questions", encode)
    vqa = transformers.pipeline("vqa", model=str(pretrained))
    vqa.model.register_forward_hook(from_the_word_states, with_kwargs=True)
    square = Image.new("RGB", (99, 99))
    square.paste("white", (0, 0, 25, 25))
    explanation = hf_mcan.explain(vqa, square, "what is it", choices=["yes", "no"])
    assert explanation.answers[0]["answer"] == "yes"
    assert max(explanation.word_evidence, key=lambda one: one[1])[0] == "it"
    assert max(np.unravel_index(explanation.heatmap.argmax(), (99, 99))) < 25


def test_hiecoatts_levels_are_shown_apart_and_in_order():
    model = tiny_model("hiecoatt-alternating", phrase_level_attention=False)
    explanation = hf_mcan.explain((model, tiny_processor()), None, "w1 w2 w3", regions=torch.randn(4, WIDTH))
    is_flat = {name: np.ptp(level.regions) < 1e-7 for name, level in explanation.levels.items()}
    assert list(is_flat.items()) == [("word", False), ("phrase", True), ("question", False)]
    assert {"Word level", "Phrase level", "Question level"} < {axes.get_title() for axes in explanation.plot().axes}


def test_words_are_shown_as_they_were_written():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "banda", "##na", "?", "猫"]
    tokenizer = transformers.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)})
    expected = [("A", [1]), ("Bandana", [2, 3]), ("猫", [4]), ("zebra", [5]), ("?", [6])]
    assert written_words(tokenizer, "A Bandana 猫 zebra?", 8) == expected


def test_a_long_questions_labels_do_not_overprint():
    question = " ".join(f"w{n % 20}" for n in range(60))
    figure = hf_mcan.explain(
        (tiny_model("mcan"), tiny_processor()), None, question, regions=torch.randn(4, WIDTH)
    ).plot()
    FigureCanvasAgg(figure).draw()
    boxes = [label.get_window_extent() for label in figure.axes[-1].get_yticklabels()]
    assert len(boxes) > 5 and not any(one.overlaps(other) for one, other in zip(boxes, boxes[1:], strict=False))


@pytest.mark.filterwarnings("error:Glyph")
def test_a_letter_that_only_another_font_has_is_drawn(monkeypatch):
    fonts = list(Path(matplotlib.get_data_path()).glob("fonts/ttf/STIXGeneral.ttf"))
    monkeypatch.setattr(matplotlib.font_manager, "findSystemFonts", lambda: list(map(str, fonts)))
    explanation = hf_mcan.explain((tiny_model("mcan"), tiny_processor()), None, "w1 の", regions=torch.randn(4, WIDTH))
    FigureCanvasAgg(explanation.plot()).draw()


def test_weak_evidence_is_not_drawn_as_strong():
    picture, heat = Image.new("RGB", (30, 10), "grey"), np.array([[0.0, 0.0, 0.1]])
    assert [np.ptp(np.asarray(overlay(picture, scale * heat)), 2).max() > 50 for scale in (1, 30)] == [False, True]
