"""Tiny real models and data for the tests."""

import csv
import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image

import hf_mcan

ROOT = Path(__file__).parent.parent
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}
QUICK = {
    "text_encoder": "none",
    "epochs": 1,
    "settings": {"hidden_size": 32, "word_dim": 16, "final_fit": False, "question_only": False, "half_encoders": False},
}
BLIP_WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] what colour is it ? red green blue yes no pink".split()  # noqa: SIM905
LISTED = ["yes", "no", "red", "green", "blue", "red blue", "what"]  # the tiny pretrained model's answers
WORDS, WIDTH, ANSWERS = 23, 10, 7
TINY_TRANSFORMER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}

# Every registered family, and the variants that take other code paths.
VARIANTS = {name: (name, {}) for name in hf_mcan.FAMILIES} | {
    "mcan-deep-boxes": ("mcan", {"num_hidden_layers": 2, "use_boxes": True, "box_dim": 6, "num_glimpses": 2}),
    "mcan-id-ga": (
        "mcan",
        {"layer": "id-ga", "question_encoder": "positions", "word_shortcut": True, "bilinear_size": 8},
    ),
    "mcan-stacking": ("mcan", {"layer": "sa-ga", "cascade": "stacking", "num_hidden_layers": 2}),
    "mcan-pretrained": (
        "mcan",
        {
            "text_encoder_config": hf.BertConfig(vocab_size=WORDS, **TINY_TRANSFORMER).to_dict(),
            "question_encoder": "linear",
            "standardize_features": True,
            "answer_prior": True,
            "answer_vectors": True,
            "answer_mentions": True,
            "mention_attention": True,
            "feature_noise": 0.5,
        },
    ),
    "hiecoatt-max": ("hiecoatt-parallel", {"co_attention": "parallel-max"}),
    "ban-counter": ("ban", {"use_counter": True}),
    "butd-openvqa": ("butd", {"openvqa_padding": True}),
}


def tiny_model(name, **settings):
    name, own = VARIANTS[name]
    family = hf_mcan.FAMILIES[name]
    sizes = {"vocab_size": WORDS, "visual_feat_dim": WIDTH, "num_labels": ANSWERS, "word_dim": 12}
    config = family.model_class.config_class(**sizes | family.config_at(16) | family.variant | own | settings)
    model = family.model_class(config).eval()
    if model.answer_text is not None:
        for parameter in model.answer_text.parameters():
            torch.nn.init.normal_(parameter, std=0.1)  # they start at zero, which would hide faults
        model.answer_text.set_vectors(torch.randn(ANSWERS, WIDTH), torch.randn(20, WIDTH))
        if mentions := model.answer_text.mentions:
            sample = random_batch((4,) * 9, (1,) * 9)
            mentions.set_answers(
                [[3], [5], [8, 9], [], [12], [17], [20]], sample["input_ids"], sample["attention_mask"]
            )
    return model


def random_batch(words=(5, 2, 7), regions=(4, 12, 1), seed=0):
    """Padding holds noise, which a model must not read."""
    random = torch.Generator().manual_seed(seed)
    corners = torch.rand(len(words), max(regions), 2, generator=random) / 2
    return {
        "input_ids": torch.randint(1, WORDS, (len(words), max(words)), generator=random),
        "attention_mask": (torch.arange(max(words)) < torch.tensor(words)[:, None]).long(),
        "visual_feats": torch.randn(len(words), max(regions), WIDTH, generator=random),
        "visual_attention_mask": (torch.arange(max(regions)) < torch.tensor(regions)[:, None]).long(),
        "visual_pos": torch.cat([corners, corners + torch.rand(corners.shape, generator=random) / 2], -1),
    }


def alone(batch, row):
    """One example of a batch, without its padding."""
    words, regions = (int(batch[mask][row].sum()) for mask in ("attention_mask", "visual_attention_mask"))
    return {name: value[row : row + 1, : regions if "visual" in name else words] for name, value in batch.items()}


def tiny_processor(encoder=None):
    return hf_mcan.MCANProcessor(hf_mcan.build_tokenizer([" ".join(f"w{i}" for i in range(WORDS - 2))]), encoder)


def make_encoder(kind, folder, seed=0):
    torch.manual_seed(seed)
    patches = TINY_TRANSFORMER | {"image_size": 32, "patch_size": 8}
    if kind == "siglip":
        model = hf.SiglipVisionModel(hf.SiglipVisionConfig(**patches))
    elif kind == "dinov2":
        model = hf.Dinov2Model(hf.Dinov2Config(**patches))
    elif kind == "dinov2_with_registers":
        model = hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**patches))
    elif kind == "vit":
        model = hf.ViTModel(hf.ViTConfig(**patches))
    elif kind == "resnet":
        model = hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]))
    else:
        tokenizer = hf_mcan.build_tokenizer(["a photo of red green blue yes no pink"])
        text = TINY_TRANSFORMER | {
            "vocab_size": len(tokenizer),
            "max_position_embeddings": 8,
            "bos_token_id": 0,
            "eos_token_id": 0,
        }
        model = hf.SiglipModel(hf.SiglipConfig(vision_config=patches, text_config=text))
        tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def make_text_encoder(folder):
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] what colour is it red green blue ?".split()  # noqa: SIM905
    hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    hf.BertModel(hf.BertConfig(vocab_size=len(words), **TINY_TRANSFORMER)).save_pretrained(folder)
    return str(folder)


def make_shapes(folder):
    random = np.random.default_rng(0)
    (folder / "images").mkdir()
    for split, count in (("train", 12), ("test", 4)):
        rows = []
        for name, colour in COLOURS.items():
            for number in range(count):
                image = f"images/{split}-{name}-{number}.png"
                Image.fromarray(random.normal(colour, 20, (24, 40, 3)).clip(0, 255).astype(np.uint8)).save(
                    folder / image
                )
                rows.append({"image": image, "question": "What colour is it?", "answer": name, "answer_type": "open"})
                yes = "yes" if name == "red" else "no"
                rows.append({"image": image, "question": "Is it red?", "answer": yes, "answer_type": "closed"})
        write_table(folder / f"{split}.csv", rows)
    return folder


def write_table(file, rows):
    if file.suffix == ".csv":
        with file.open("w", newline="", encoding="utf-8") as stream:
            table = csv.DictWriter(stream, list(rows[0]))
            table.writeheader()
            table.writerows(rows)
    else:
        file.write_text("\n".join(map(json.dumps, rows)) if file.suffix == ".jsonl" else json.dumps(rows))
    return file


def feature_task(folder, images=24):
    """Keywords for `train` on feature files whose first two values give the answer."""
    random = np.random.default_rng(0)
    (folder / "features").mkdir()
    rows = []
    for image in range(images):
        features = random.normal(size=(2 + image % 4, WIDTH)).astype(np.float32)
        features[:, image % 2] += 4
        np.save(folder / "features" / f"{image}.npy", features)
        for question in ("which one", "is it the first"):
            answer = (["first", "second"] if "which" in question else ["yes", "no"])[image % 2]
            rows.append({"question_id": len(rows), "image_id": image, "question": question, "answer": answer})
    return {"data": write_table(folder / "train.jsonl", rows), "features": folder / "features"}


def weights_of(folder):
    return hf.AutoModelForVisualQuestionAnswering.from_pretrained(folder).state_dict()


def run_python(*arguments, check=True, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert not check or done.returncode == 0, done.stderr[-4000:]
    return done


def without(*modules):
    """Code that makes the rest of a program run as if these modules were not installed."""
    return f"import sys; sys.modules.update(dict.fromkeys({modules!r}))\n"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_two_pythons(*arguments):
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    return run_python(*launcher.split(), *arguments)


def in_two_processes(job, folder, options):
    """What a job of in_two_processes.py gave in each."""
    run_two_pythons(ROOT / "tests" / "in_two_processes.py", job, folder, json.dumps(options, default=str))
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)]
