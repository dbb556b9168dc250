"""Tiny SigLIP and CLIP models with random weights, saved by `transformers`."""

import string

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

TOWER = {"hidden_size": 32, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 4}


def save_aligned(folder, family="siglip", seed=0, activation=None):
    """Return the model. Its tokenizer has a token for each letter, and a text has at most 24."""
    vocabulary = {
        token: n for n, token in enumerate(["<pad>", "<unk>", *string.ascii_lowercase, "<s>", "<eos>"])
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "<eos>"])
    ends = [(token, vocabulary[token]) for token in ("<s>", "<eos>")]
    template = "<s> " * (family == "clip") + "$A <eos>"
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=ends)
    tower = TOWER | ({"hidden_act": activation} if activation else {})
    ids = {"pad_token_id": 0, "bos_token_id": ends[0][1], "eos_token_id": ends[1][1]}
    towers = {
        "text_config": tower | ids | {"vocab_size": len(vocabulary), "max_position_embeddings": 24},
        "vision_config": tower | {"image_size": 32, "patch_size": 8},
    }
    torch.manual_seed(seed)
    if family == "clip":
        model = transformers.CLIPModel(transformers.CLIPConfig(**towers, projection_dim=24))
        processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    else:
        model = transformers.SiglipModel(transformers.SiglipConfig(**towers))
        processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32}, resample=2)
    for parameter in model.parameters():  # so that no bias is 0 and no norm is plain
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.logit_scale.data.fill_(4.6)
    model.eval().save_pretrained(folder)
    processor.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return model.requires_grad_(False), processor, tokenizer
