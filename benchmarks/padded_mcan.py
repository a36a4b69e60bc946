"""The baseline: MCAN-small from stock `torch.nn` layers, padded to 100 regions and 14 words."""

import torch
from torch import nn

WORDS, REGIONS = 14, 100


class Reduction(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.score = nn.Sequential(nn.Linear(width, 512), nn.ReLU(), nn.Dropout(0.1), nn.Linear(512, 1))
        self.merge = nn.Linear(width, 2 * width)

    def forward(self, states, padding):
        weights = self.score(states).masked_fill(padding[..., None], -torch.inf).softmax(1)
        return self.merge((weights * states).sum(1))


class PaddedMCAN(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, depth = config.hidden_size, range(config.num_hidden_layers)
        layer = {"d_model": width, "nhead": 8, "dim_feedforward": 4 * width, "batch_first": True}
        self.words = nn.Embedding(config.vocab_size, 300)
        self.lstm = nn.LSTM(300, width, batch_first=True)
        self.project = nn.Linear(config.visual_feat_dim, width)
        self.encoder = nn.ModuleList(nn.TransformerEncoderLayer(**layer) for _ in depth)
        self.decoder = nn.ModuleList(nn.TransformerDecoderLayer(**layer) for _ in depth)
        self.reduce_text, self.reduce_image = Reduction(width), Reduction(width)
        self.head = nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, config.num_labels))

    def forward(self, input_ids, attention_mask, visual_feats, visual_attention_mask):
        no_word, no_region = attention_mask == 0, visual_attention_mask == 0
        text, image = self.lstm(self.words(input_ids))[0], self.project(visual_feats)
        for layer in self.encoder:
            text = layer(text, src_key_padding_mask=no_word)
        for layer in self.decoder:
            image = layer(image, text, tgt_key_padding_mask=no_region, memory_key_padding_mask=no_word)
        return self.head(self.reduce_text(text, no_word) + self.reduce_image(image, no_region))
