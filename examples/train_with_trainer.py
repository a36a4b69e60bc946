"""python examples/train_with_trainer.py TABLE IMAGE_FOLDER OUTPUT [ENCODER]"""

import sys
from pathlib import Path

from transformers import Trainer, TrainingArguments, set_seed

import hf_mcan

table, images, output, *encoder = sys.argv[1:]
set_seed(0)
examples = hf_mcan.load_examples(table, images=images)
regions = hf_mcan.extract(images, Path(output, "features"), encoder=encoder[0] if encoder else None)
processor = hf_mcan.MCANProcessor(hf_mcan.build_tokenizer(examples["question"]), regions.encoder_settings)

config = hf_mcan.MCANConfig(
    vocab_size=len(processor.tokenizer),
    visual_feat_dim=next(iter(regions.values())).features.shape[1],
    id2label=dict(enumerate(sorted({answer.lower() for answer in examples["answer"]}))),
    hidden_size=64,
    num_hidden_layers=1,
)
trainer = Trainer(
    model=hf_mcan.MCANForVisualQuestionAnswering(config),
    args=TrainingArguments(
        output,
        num_train_epochs=10,
        learning_rate=2e-3,
        save_strategy="no",
        remove_unused_columns=False,  # the collator reads the examples' own columns
    ),
    train_dataset=examples,
    data_collator=hf_mcan.VQACollator(processor, config, regions),
    processing_class=processor,
)
trainer.train()
trainer.save_model()
