"""Train the notebook's tiny language model on Python's built-in help, a character at a time.

    python scripts/train_language_example.py

Needs torch and litert-torch, in an environment of their own. The last tenth of the text is never trained on.
"""

from pathlib import Path
from pydoc_data.topics import topics

import litert_torch
import torch
from torch import nn

CHARACTERS, LENGTH, WIDTH, STEPS = 128, 64, 64, 1200


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.positions = nn.Embedding(CHARACTERS, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        nn.init.normal_(self.table.weight, std=0.1)
        self.blocks, self.norm = nn.ModuleList([Block(), Block()]), nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        x = self.table(tokens) + self.positions
        for block in self.blocks:
            x = block(x)
        return nn.functional.linear(self.norm(x), self.table.weight)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.mix = (
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)),
            nn.Linear(WIDTH, WIDTH),
        )
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.GELU(), nn.Linear(3 * WIDTH, WIDTH)
        )

    def forward(self, x):
        heads = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in self.project(x).chunk(3, -1))
        x = x + self.mix(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.feed(x)


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
    text, model = text[: len(text) * 9 // 10], Decoder()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEPS)
    for _ in range(STEPS):
        rows = text[torch.randint(len(text) - LENGTH, (16, 1)) + torch.arange(LENGTH + 1)]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(rows[:, :-1]).transpose(1, 2), rows[:, 1:]).backward()
        optimizer.step()
        schedule.step()
    converted = litert_torch.convert(model.eval(), sample_kwargs={"tokens": text[None, :LENGTH].int()})
    converted.export(str(Path(__file__).parent.parent / "calibrate/bundled/characters.tflite"))


if __name__ == "__main__":
    main()
