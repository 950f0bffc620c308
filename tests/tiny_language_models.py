"""Stock transformers architectures at a size that trains in a moment. Nothing is downloaded."""

import lightning.pytorch as pl
import torch
import transformers
from torch.utils.data import DataLoader

VOCABULARY = 50
_SIZE = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOKENS = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}


def tiny_model(family, dropout=0.0, **overrides):
    settings = {**_SIZE, **_TOKENS, **overrides}
    if family == "bert":
        dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        return transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=24, **settings, **dropouts))
    if family == "gpt2":
        dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings, **dropouts))
    config = transformers.LlamaConfig(
        intermediate_size=24, num_key_value_heads=1, attention_dropout=dropout, **settings
    )
    return transformers.LlamaForCausalLM(config)


def token_batches(shapes=((3, 7), (3, 10), (4, 5))):
    """Padded batches of changing size."""
    generator, batches = torch.Generator().manual_seed(1), []
    for shape in shapes:
        mask = torch.ones(shape, dtype=torch.long)
        mask[0, -2:] = 0
        ids = torch.randint(2, VOCABULARY, shape, generator=generator) * mask
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})
    return DataLoader(batches, batch_size=None)


class LanguageModel(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], lr=0.5)
