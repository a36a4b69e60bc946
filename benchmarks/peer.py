"""The default beside a small chat model with LoRA: python benchmarks/peer.py DATA WORK [SET ...]

DATA holds slake/ and daquar/. Each contender runs on one core, from pictures that it has not encoded. Finished
stages in WORK are kept.
"""

import os
import random
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import peft
import torch
from measuring import alternate, publish
from PIL import Image
from transformers import get_linear_schedule_with_warmup, pipeline

import hf_mcan
from hf_mcan.models.answers import plain_text
from hf_mcan.processing.chat import ChatNetwork, templated
from hf_mcan.processing.packing import has_int8, with_packed_weights
from hf_mcan.questions.examples import cells_of

PEER = "HuggingFaceTB/SmolVLM-256M-Instruct"
TITLES = {"slake": "SLAKE", "daquar": "DAQUAR"}
LORA = peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj")
EPOCHS = 3
RATE = 4e-4
QUESTIONS_IN_A_STEP = 16  # at most; they are all about one picture, whose tokens they share
LONGEST_ANSWER = 16
TIMED_QUESTIONS = 10


def by_picture(file):
    examples, found = hf_mcan.load_examples(file), defaultdict(list)
    for image, *row in zip(cells_of(examples, "image"), examples["question"][:], examples["answer"][:], strict=True):
        found[image].append(row)
    return found


def timed(file, work):
    """What `work` returns, and its core-minutes."""
    if not file.exists():
        started = time.process_time()
        torch.save((work(), (time.process_time() - started) / 60), file)
    return torch.load(file)


class Peer:
    """Its frozen tower has our encoders' quick precision, and sees one tile of 512 pixels."""

    def __init__(self):
        torch.manual_seed(0)
        self.chat = ChatNetwork(PEER, torch.float32)
        self.model = peft.inject_adapter_in_model(LORA, self.chat.model)
        with_packed_weights(self.model.model.vision_model, has_int8(self.model.device))
        self.tokenizer = self.chat.processor.tokenizer
        self.end = self.tokenizer.convert_tokens_to_ids("<end_of_utterance>")

    @torch.no_grad()
    def opening(self, image):
        """The embeddings of all that comes before the question, the picture among them."""
        inputs = self.chat.inputs(Image.open(image).convert("RGB"), self.chat.opening)
        states = self.model.get_input_embeddings()(inputs.input_ids[0])
        picture = self.model.model.get_image_features(inputs.pixel_values, inputs.pixel_attention_mask).pooler_output
        states[inputs.input_ids[0] == self.model.config.image_token_id] = picture[0]
        return states

    def ids(self, text):
        return self.tokenizer(text, add_special_tokens=False).input_ids

    def prompt(self, question):
        return self.ids(templated(self.chat.processor, question).removeprefix(self.chat.opening))

    def states(self, opening, rows):
        """Of the rows' tokens, as one sequence in which each row sees the opening and itself."""
        owners = torch.tensor([0] * len(opening) + [place for place, row in enumerate(rows, 1) for _ in row])
        positions = torch.cat([torch.arange(len(opening)), *(len(opening) + torch.arange(len(row)) for row in rows)])
        attends = ((owners[:, None] == owners) | (owners == 0)).tril()
        words = self.model.get_input_embeddings()(torch.tensor([token for row in rows for token in row]))
        inputs = {"inputs_embeds": torch.cat([opening, words])[None], "position_ids": positions[None]}
        output = self.model.model.text_model(**inputs, attention_mask=attends[None, None], use_cache=False)
        return output.last_hidden_state[0, len(opening) :].split(list(map(len, rows)))

    def loss(self, opening, asked):
        answers = [[*self.ids(f" {answer}"), self.end] for _, answer in asked]
        rows = [self.prompt(question) + own[:-1] for (question, _), own in zip(asked, answers, strict=True)]
        last = [own[-len(answer) :] for own, answer in zip(self.states(opening, rows), answers, strict=True)]
        targets = torch.tensor([token for answer in answers for token in answer])
        return torch.nn.functional.cross_entropy(self.model.lm_head(torch.cat(last)), targets, reduction="sum")

    def fit(self, openings, training):
        draw, steps = random.Random(0), []
        for _ in range(EPOCHS):
            epoch = []
            for image, asked in training.items():
                parts, shuffled = -(-len(asked) // QUESTIONS_IN_A_STEP), draw.sample(asked, len(asked))
                epoch += [(image, shuffled[part::parts]) for part in range(parts)]
            steps += draw.sample(epoch, len(epoch))
        weights = [one for one in self.model.parameters() if one.requires_grad]
        optimizer = torch.optim.AdamW(weights, RATE, weight_decay=0.01, fused=True)
        schedule = get_linear_schedule_with_warmup(optimizer, len(steps) // 20, len(steps))
        for step, (image, asked) in enumerate(steps):
            (loss := self.loss(openings[image], asked)).div(QUESTIONS_IN_A_STEP).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if step % 50 == 0:
                print(f"Step {step} of {len(steps)}: loss {loss.item() / len(asked):.2f}", file=sys.stderr)
        return peft.get_peft_model_state_dict(self.model)

    def merge(self, adapter):
        peft.set_peft_model_state_dict(self.model, adapter)
        for layer in self.model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.merge()

    @torch.inference_mode()
    def answers(self, opening, questions):
        """Greedily. The questions are padded on their left, and the opening is computed once."""
        text_model = self.model.model.text_model
        seen = text_model(inputs_embeds=opening[None], use_cache=True)[self.chat.cache_name]
        seen.batch_repeat_interleave(len(questions))
        prompts = self.tokenizer.pad({"input_ids": list(map(self.prompt, questions))}, padding_side="left")
        ids = torch.tensor(prompts["input_ids"])
        mask = torch.nn.functional.pad(torch.tensor(prompts["attention_mask"]), (len(opening), 0), value=1)
        written = ids[:, :0]
        while written.shape[1] < LONGEST_ANSWER and not (written == self.end).any(1).all():
            positions = (mask.cumsum(1) - 1)[:, -ids.shape[1] :]
            states = text_model(ids, mask, positions, **self.chat.after(seen)).last_hidden_state
            ids = self.model.lm_head(states[:, -1:]).argmax(-1)
            written = torch.cat([written, ids], 1)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        return [self.tokenizer.decode(row[: [*row, self.end].index(self.end)]) for row in written.tolist()]

    def accuracy(self, test):
        """It is not asked to spell an underscore or an article as the labels do."""
        right = []
        for image, asked in test.items():
            given = self.answers(self.opening(image), [question for question, _ in asked])
            right += [plain_text(one) == plain_text(answer) for one, (_, answer) in zip(given, asked, strict=True)]
        return 100 * statistics.mean(right)


def rows_of(data, work, name):
    training, test = by_picture(data / name / "train.csv"), by_picture(data / name / "validation.csv")
    peer = Peer()
    openings, encoding = timed(work / f"{name}-pictures.pt", lambda: {one: peer.opening(one) for one in training})
    adapter, fitting = timed(work / f"{name}-adapter.pt", lambda: peer.fit(openings, training))
    peer.merge(adapter)
    theirs, _ = timed(work / f"{name}-accuracy.pt", lambda: peer.accuracy(test))

    os.environ["HF_MCAN_CACHE"] = str(work / f"{name}-cache")
    model, files = work / f"{name}-ours", data / name
    _, minutes = timed(work / f"{name}-ours.pt", lambda: bool(hf_mcan.train(files / "train.csv", model)))
    ours, _ = timed(work / f"{name}-score.pt", lambda: hf_mcan.evaluate(model, files / "validation.csv")["accuracy"])

    vqa, asked = pipeline("vqa", model=str(model)), [(image, own[0][0]) for image, own in test.items()]
    calls = {
        "ours": lambda turn: vqa(*asked[turn]),
        "peer": lambda turn: peer.answers(peer.opening(asked[turn][0]), [asked[turn][1]]),
    }
    seconds = {key: f"{statistics.median(own):.2f}" for key, own in alternate(calls, TIMED_QUESTIONS).items()}
    return [
        [TITLES[name], "the default", f"{ours:.1f}", f"{minutes:.0f}", seconds["ours"]],
        [TITLES[name], "SmolVLM-256M with LoRA", f"{theirs:.1f}", f"{encoding + fitting:.0f}", seconds["peer"]],
    ]


if __name__ == "__main__":
    data, work = map(Path, sys.argv[1:3])
    work.mkdir(exist_ok=True)
    torch.set_num_threads(1)
    rows = [row for name in sys.argv[3:] or TITLES for row in rows_of(data, work, name)]
    header = ["Data", "Model", "Accuracy", "Core-minutes to train", "Seconds to answer"]
    publish("peer", header, rows, page="results.md")
