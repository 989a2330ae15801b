"""A causal language model of transformers as a LightningModule, and its samples. Neither knows of sharding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

from lightning_mp.app.corpus import Corpus

_WARM_UP_STEPS, _NEW_TOKENS = 10, 32
BYTES_PER_TOKEN = 4  # roughly, in English
_LONGEST_WORD = 24


class LanguageModel(L.LightningModule):
    """Trains `net` on its own loss. After each test, `continued` holds the `prompt` and its continuation."""

    def __init__(self, net: nn.Module, learning_rate: float, prompt: Sequence[int] = ()) -> None:
        super().__init__()
        self.net: Any = net
        self.learning_rate, self.prompt, self.continued = learning_rate, list(prompt), list[int]()

    def _loss(self, tokens: Tensor) -> Tensor:
        return self.net(input_ids=tokens, labels=tokens, use_cache=False).loss

    def training_step(self, tokens: Tensor) -> Tensor:
        loss = self._loss(tokens)
        self.log("train_loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def test_step(self, tokens: Tensor) -> None:
        self.log("test_loss", self._loss(tokens), sync_dist=True, batch_size=len(tokens))

    def on_test_end(self) -> None:
        """Decodes greedily. `generate` would follow the model's own generation settings, which may be anything."""
        tokens = torch.tensor([self.prompt], device=self.device)
        room = (getattr(self.net.config, "max_position_embeddings", None) or math.inf) - len(self.prompt)
        for _ in range(int(max(min(_NEW_TOKENS, room), 1))):
            logits = self.net(input_ids=tokens, use_cache=False).logits
            tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
        self.continued = tokens[0].tolist()

    def configure_optimizers(self) -> Any:
        """The rate is constant after its warm-up, so that a run can be resumed with more steps."""
        trained = [each for each in self.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, self.learning_rate, weight_decay=0)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / _WARM_UP_STEPS, total_iters=_WARM_UP_STEPS - 1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warm_up, "interval": "step"}}


@dataclass(frozen=True)
class Passages:
    """A sample of `length` tokens begins at each byte of the split. Samples are tokenised when they are read."""

    corpus: Corpus
    split: range
    tokenizer: Any
    length: int
    vocabulary: int  # the rows of the model's embedding

    def __len__(self) -> int:
        return len(self.split)

    def batch(self, indices: Sequence[int]) -> Tensor:
        return torch.tensor([self.tokens(index) for index in indices])

    def tokens(self, index: int) -> list[int]:
        """Returns one sample. Near the split's end it begins earlier, so it is only short if the split is."""
        size = 2 * BYTES_PER_TOKEN * self.length
        while True:
            start = max(min(self.split[index], self.split.stop - size), self.split.start)
            text = self.corpus.read(start, min(start + size, self.split.stop)).decode(errors="ignore")
            text = text[max(text.find(" ", 0, _LONGEST_WORD), 0) :] if start else text  # Skip a partial word.
            tokens = self.tokenizer(text, verbose=False).input_ids
            if len(tokens) > self.length or size >= len(self.split):
                return self.checked(tokens[: self.length])
            size *= 2

    def checked(self, tokens: list[int]) -> list[int]:
        """Returns `tokens` if the model has them all. Many tokenizers have a few more tokens than their model."""
        if (largest := max(tokens, default=0)) >= self.vocabulary:
            raise ValueError(
                f"The tokenizer does not fit the model: it gives {self.tokenizer.decode([largest])!r} the id "
                f"{largest}, and the model's vocabulary has {self.vocabulary} tokens. Remove that token from the text, "
                "or enlarge the model with `resize_token_embeddings`."
            )
        return tokens
