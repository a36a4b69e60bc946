"""accelerate launch examples/train_with_accelerate.py TABLE OUTPUT [MODEL]

Fine-tunes `mcan-base`, or another saved model, in a loop of your own.
"""

import sys

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import get_linear_schedule_with_warmup

import hf_mcan

EPOCHS = 10

table, output, *start = sys.argv[1:]
accelerator = Accelerator()
parts = hf_mcan.prepare(table, from_model=start[0] if start else None, device=accelerator.device)

loader = DataLoader(parts["train_dataset"], batch_size=16, shuffle=True, collate_fn=parts["data_collator"])
optimizer = torch.optim.AdamW(parts["model"].parameters(), lr=1e-3)
steps = EPOCHS * len(loader)
schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
model, optimizer, loader, schedule = accelerator.prepare(parts["model"], optimizer, loader, schedule)

model.train()
for _ in range(EPOCHS):
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

if scores := parts.mix():  # blends with the start's weights and calibrates, on the held-out pictures
    accelerator.print(f"Accuracy on held-out pictures: {scores['accuracy']:.1f}%")
if accelerator.is_main_process:
    parts["model"].save_pretrained(output)
    parts["processing_class"].save_pretrained(output)
