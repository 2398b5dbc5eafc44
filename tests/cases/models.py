"""Small instances of real architectures. Each gives `(model, inputs)`, and `model(**inputs).loss` is a loss."""

import torch
import transformers


def _tokens(batch=2, length=16, vocabulary=1000):
    tokens = torch.randint(vocabulary, (batch, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def gpt2(layers=2, **options):
    config = transformers.GPT2Config(
        n_layer=layers, n_embd=64, n_head=4, vocab_size=1000, bos_token_id=0, eos_token_id=0, **options
    )
    return transformers.GPT2LMHeadModel(config), _tokens()


def bert(layers=2, **options):
    config = transformers.BertConfig(
        num_hidden_layers=layers,
        hidden_size=64,
        num_attention_heads=4,
        intermediate_size=128,
        vocab_size=1000,
        **options,
    )
    return transformers.BertForMaskedLM(config), _tokens()


def llama(layers=2, **options):
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=128,
        vocab_size=1000,
        **options,
    )
    return transformers.LlamaForCausalLM(config), _tokens()


def resnet(depths=(2, 3), **options):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=list(depths), num_labels=5, **options
    )
    inputs = {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.randint(5, (2,))}
    return transformers.ResNetForImageClassification(config), inputs


MODELS = {build.__name__: build for build in (gpt2, bert, llama, resnet)}
