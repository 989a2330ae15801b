"""Fine-tunes a pretrained language model on a text file, generates from it, and saves it with `save_pretrained`."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_mp import HybridParallelStrategy


class LanguageModel(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()

    def training_step(self, tokens: Tensor) -> Tensor:
        loss = self.model(input_ids=tokens, labels=tokens).loss
        self.print(f"step {self.global_step}: loss {loss:.5f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's own manual")
    parser.add_argument("--prompt", default="The assignment statement")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--devices", type=int, default=2, help="1 trains without lightning_mp, for comparison")
    parser.add_argument("--out", default="outputs/finetuned")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 64:
        parser.error(f"{args.text} has {len(tokens)} tokens, and one sample takes 64.")

    L.seed_everything(0)
    module = LanguageModel(args.model)
    trainer = L.Trainer(
        accelerator="cuda" if torch.cuda.device_count() >= args.devices else "cpu",
        devices=args.devices,
        strategy=HybridParallelStrategy() if args.devices > 1 else "auto",
        max_steps=args.steps,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, DataLoader(list(tokens.unfold(0, 64, 64)), batch_size=2, shuffle=True))

    if trainer.is_global_zero:  # the model is an ordinary one again
        output = module.model.eval().generate(**tokenizer(args.prompt, return_tensors="pt"), max_new_tokens=30)
        print(tokenizer.decode(output[0]))
        module.model.save_pretrained(args.out)
        tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
