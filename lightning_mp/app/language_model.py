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
BYTES_A_TOKEN = 4  # about, in English
_LONGEST_WORD = 24


class LanguageModel(L.LightningModule):
    """After each test it continues the `prompt`."""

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
        """It decodes greedily. `generate` would follow the model's own settings, which may ask for anything."""
        tokens = torch.tensor([self.prompt], device=self.device)
        room = (getattr(self.net.config, "max_position_embeddings", None) or math.inf) - len(self.prompt)
        for _ in range(int(max(min(_NEW_TOKENS, room), 1))):
            logits = self.net(input_ids=tokens, use_cache=False).logits
            tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
        self.continued = tokens[0].tolist()

    def configure_optimizers(self) -> Any:
        """The rate stays after its warm-up, so that a run can be resumed with more steps."""
        trained = [each for each in self.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, self.learning_rate, weight_decay=0)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / _WARM_UP_STEPS, total_iters=_WARM_UP_STEPS - 1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warm_up, "interval": "step"}}


@dataclass(frozen=True)
class Passages:
    """One of `length` tokens begins at each byte of a part of the corpus. Only what is used is ever tokenised."""

    corpus: Corpus
    part: range
    tokenizer: Any
    length: int
    vocabulary: int  # the rows of the model's embedding

    def __len__(self) -> int:
        return len(self.part)

    def batch(self, places: Sequence[int]) -> Tensor:
        return torch.tensor([self.tokens(place) for place in places])

    def tokens(self, place: int) -> list[int]:
        """Near the part's end it begins earlier. It is shorter than `length` only if the whole part is."""
        size = 2 * BYTES_A_TOKEN * self.length
        while True:
            start = max(min(self.part[place], self.part.stop - size), self.part.start)
            text = self.corpus.read(start, min(start + size, self.part.stop)).decode(errors="ignore")
            text = text[max(text.find(" ", 0, _LONGEST_WORD), 0) :] if start else text  # it may begin within a word
            tokens = self.tokenizer(text, verbose=False).input_ids
            if len(tokens) > self.length or size >= len(self.part):
                return self.checked(tokens[: self.length])
            size *= 2

    def checked(self, tokens: list[int]) -> list[int]:
        """Many a tokenizer has a few more tokens than its model, which does no harm until a text has one."""
        if (largest := max(tokens, default=0)) >= self.vocabulary:
            raise ValueError(
                f"The tokenizer does not fit the model: it gives {self.tokenizer.decode([largest])!r} the id "
                f"{largest}, and the model's vocabulary has {self.vocabulary} tokens. Remove that token from the text, "
                "or enlarge the model with `resize_token_embeddings`."
            )
        return tokens
