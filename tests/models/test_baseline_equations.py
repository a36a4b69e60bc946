"""The baselines that have no reference outputs, against loops over one unpadded example."""

import itertools
import math

import pytest
import torch
from helpers import alone, random_batch, tiny_model
from torch.testing import assert_close

from hf_mcan.models.counter import Counter
from hf_mcan.models.layers import Rows


def softmax(scores):
    return torch.stack([score.reshape(()) for score in scores]).softmax(0)


def mix(weights, items):
    return sum(weight * item for weight, item in zip(weights, items, strict=True))


def affinities(module, words, regions):
    return [[(word @ module.affinity_proj(region)).tanh() for region in regions] for word in words]


def parallel_max(module, words, regions):
    c = affinities(module, words, regions)
    return mix(softmax(map(max, c)), words), mix(softmax(map(max, zip(*c, strict=True))), regions)


def parallel(module, words, regions):
    c = affinities(module, words, regions)
    q, v = [module.text_proj(one) for one in words], [module.visual_proj(one) for one in regions]
    on_words = softmax(module.text_score[2]((q[i] + mix(c[i], v)).tanh()) for i in range(len(q)))
    on_regions = softmax(module.visual_score[2]((v[j] + mix([row[j] for row in c], q)).tanh()) for j in range(len(v)))
    return mix(on_words, words), mix(on_regions, regions)


def alternating(module, words, regions):
    def attend(step, items, guide=None):
        shift = 0 if guide is None else step.guide_proj(guide)
        return mix(softmax(step.score[2]((step.item_proj(one) + shift).tanh()) for one in items), items)

    image = attend(module.visual_step, regions, attend(module.summary_step, words))
    return attend(module.text_step, words, image), image


@pytest.mark.parametrize(
    ("form", "loops"), [("parallel", parallel), ("parallel-max", parallel_max), ("alternating", alternating)]
)
def test_hiecoatt(form, loops):
    model, batch = tiny_model("hiecoatt-parallel", co_attention=form, word_dim=16, output_scale=1).model, random_batch()
    fused = model(**batch).pooler_output
    for row in range(3):
        example = alone(batch, row)
        regions = model.visual_proj(example["visual_feats"][0]).tanh()
        words = model.words(example["input_ids"][0]).tanh()
        edged = [torch.zeros(16), *words, torch.zeros(16)]
        windows = [[edged[t : t + 1], edged[t - 1 : t + 1], edged[t - 1 : t + 2]] for t in range(1, len(words) + 1)]
        grams = [
            [gram(torch.cat(window)) for gram, window in zip(model.phrases, three, strict=True)] for three in windows
        ]
        phrases = torch.stack([torch.stack(three).amax(0).tanh() for three in grams])
        state = torch.zeros(0)
        for level, text in enumerate([words, phrases, model.lstm(phrases)[0]]):
            state = model.answer_steps[level](
                torch.cat([sum(loops(model.co_attentions[level], text, regions)), state])
            ).tanh()
        assert_close(fused[row], state)


def test_a_dcn_layer():
    layer, heads = tiny_model("dcn").model.layers[0], torch.arange(16).view(4, 4)
    text, visual = torch.randn(2, 5, 16), torch.randn(2, 6, 16)
    words, regions = Rows(torch.arange(5) < torch.tensor([[3], [5]])), Rows(torch.arange(6) < torch.tensor([[4], [6]]))
    new_text, new_visual, _ = layer(words.pack(text), words, regions.pack(visual), regions)

    def updated(item, side, others, other_side):
        others = [*other_side.null_slots, *others]
        maps = [softmax(side.proj(item)[h] @ other_side.proj(one)[h] / math.sqrt(4) for one in others) for h in heads]
        return item + side.merge(torch.cat([item, mix(sum(maps) / 4, others)])).relu()

    assert_close(new_text[:3], torch.stack([updated(y, layer.text, visual[0, :4], layer.visual) for y in text[0, :3]]))
    assert_close(
        new_visual[:4], torch.stack([updated(x, layer.visual, text[0, :3], layer.text) for x in visual[0, :4]])
    )


def test_dcns_lstm_equals_pytorchs_bidirectional_one():
    ours, theirs = tiny_model("dcn").model.lstms[0], torch.nn.LSTM(12, 8, bidirectional=True, batch_first=True)
    theirs.load_state_dict(
        ours.forwards.state_dict() | {f"{k}_reverse": v for k, v in ours.backwards.state_dict().items()}
    )
    states = torch.randn(1, 6, 12)
    assert_close(ours(states, torch.arange(6)[None] < 4)[:, :4], theirs(states[:, :4])[0])


def counted_by_loops(slopes, logits, boxes):
    def f(k, x):
        rises, piece = [abs(slope) for slope in slopes[k]], min(int(x * 16), 15)
        return (sum(rises[:piece]) + (x * 16 - piece) * rises[piece]) / sum(rises)

    def distance(p, q):
        overlap = math.prod(max(0, min(p[k + 2], q[k + 2]) - max(p[k], q[k])) for k in (0, 1))
        return 1 - overlap / (sum((b[2] - b[0]) * (b[3] - b[1]) for b in (p, q)) - overlap)

    best = sorted(range(len(logits)), key=lambda i: -logits[i])[:10]
    a, pairs = {i: 1 / (1 + math.exp(-logits[i])) for i in best}, list(itertools.product(best, best))
    d = {(i, j): max(distance(boxes[i], boxes[j]), 0) for i, j in pairs}
    b = {(i, j): f(3, a[i] * a[j]) * f(4, d[i, j]) for i, j in pairs}
    s = {
        i: sum(f(2, 1 - abs(a[i] - a[j])) * math.prod(f(2, 1 - abs(b[r, i] - b[r, j])) for r in best) for j in best)
        for i in best
    }
    squared = sum(f(0, a[i] * a[j]) * f(1, d[i, j]) / (s[i] * s[j]) for i, j in pairs)
    count = min(math.sqrt(squared + sum(f(0, a[i] ** 2) / s[i] for i in best)), 10)
    sure = sum(abs(f(5, a[i]) - 0.5) for i in best) / len(best) + sum(abs(f(6, x) - 0.5) for x in d.values()) / len(d)
    return [max(0, 1 - abs(count - t)) * f(7, sure) for t in range(11)]


def test_bans_counter():
    counter, batch = Counter(), random_batch(regions=(4, 14, 1))
    torch.nn.init.normal_(counter.slopes, 1, 0.7)
    logits, boxes, mask = 3 * torch.randn(3, 14), batch["visual_pos"], batch["visual_attention_mask"].bool()
    expected = [
        counted_by_loops(counter.slopes.tolist(), logits[i, mask[i]].tolist(), boxes[i, mask[i]].tolist())
        for i in range(3)
    ]
    assert_close(counter(logits, boxes, mask), torch.tensor(expected), atol=1e-4, rtol=1e-4)


def test_the_counter_counts_an_object_with_two_boxes_once():
    counter = Counter()
    counter.reset_parameters()
    boxes = torch.tensor([[[0, 0, 0.3, 0.3], [0, 0, 0.3, 0.3], [0.5, 0.5, 0.9, 0.9], [0.4, 0, 0.6, 0.2]]])
    assert counter(torch.tensor([[20.0, 20, 20, -20]]), boxes, torch.ones(1, 4, dtype=torch.bool)).argmax() == 2
