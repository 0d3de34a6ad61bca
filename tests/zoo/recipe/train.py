"""Train the demo's language model on the zoo's made-up sentences, and save it as a checkpoint: `train.py FOLDER`."""

import sys

import torch
import transformers
from export import DECODER, tiny_tokenizer
from samples import sentences

STEPS, BATCH, LENGTH = 600, 8, 48


def train(folder):
    torch.manual_seed(0)
    tokenizer = tiny_tokenizer("llama")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER | sizes))
    stories = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(sentences(3000))["input_ids"]]
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, max_lr=0.01, total_steps=STEPS)
    for _ in range(STEPS):
        chosen = [stories[place][:LENGTH] for place in torch.randint(len(stories), (BATCH,))]
        ids = torch.tensor([story + [tokenizer.pad_token_id] * (LENGTH - len(story)) for story in chosen])
        model(ids, labels=ids.masked_fill(ids == tokenizer.pad_token_id, -100)).loss.backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    train(*sys.argv[1:])
