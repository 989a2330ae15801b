"""The command's task for `model=pretrained`: it fine-tunes a causal language model of transformers."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only
from torch.distributed import DistError

from lightning_mp.app import hub
from lightning_mp.app.corpus import JSON_LINES, Corpus
from lightning_mp.app.language_model import BYTES_PER_TOKEN, LanguageModel, Passages
from lightning_mp.app.peers import PeerError, Peers
from lightning_mp.app.text import HELD_OUT, Text, TextTask
from lightning_mp.checkpoint import storage
from lightning_mp.checkpoint.export import save_weights
from lightning_mp.checkpoint.weights import load_weights
from lightning_mp.run.config import count, number, whole_number

_RATE, _LORA_RATE = 5e-5, 5e-4
_MOST_TESTED, _LEAST_TOKENS, _PROMPT_TOKENS = 256, 8, 12
_SETTINGS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]  # of the model and its tokenizer
_UNCHANGED = ["generation_config.json", "*processor*.json", "chat_template.json"]  # copied to the tuned model
_WEIGHTS = [["model*.safetensors"], ["pytorch_model*.bin"]]  # in the order of preference


@dataclass(frozen=True)
class Pretrained:
    """The keys of `model`. As `model._target_`, this class selects `PretrainedTask`."""

    name: str
    lora_rank: int
    context: int
    prompt: str | None


class PretrainedTask(TextTask):
    """Builds the model on the meta device, and lets the strategy stream each rank's shards from the model's files."""

    is_pretrained = True
    _without_adapters: list[str] | None = None

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        given = {key: value for key, value in config["model"].items() if key != "_target_"}
        if unknown := sorted(given.keys() - Pretrained.__annotations__):
            raise ValueError(f"model=pretrained has no key {unknown[0]}, only {', '.join(Pretrained.__annotations__)}.")
        if given["name"] in (None, ""):
            raise ValueError("model=pretrained needs model.name=<a name on the Hugging Face hub, or a folder>.")
        rank, prompt = whole_number("model.lora_rank", given["lora_rank"], 0) or 0, given["prompt"]
        context = count("model.context", given["context"], _LEAST_TOKENS)
        self._model = Pretrained(str(given["name"]), rank, context, None if prompt is None else str(prompt))
        self.sample_length = context
        if config["trainer"].get("limit_test_batches") == 0:
            raise ValueError("model=pretrained reports the held-out loss, so trainer.limit_test_batches cannot be 0.")
        rate, default = config["learning_rate"], _LORA_RATE if rank else _RATE
        self._rate = config["learning_rate"] = default if rate is None else number("learning_rate", rate)

    def prepare(self, peers: Peers) -> None:
        needed = ["transformers", "safetensors", *["peft"] * bool(self._model.lora_rank)]
        if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
            raise ImportError(f"model=pretrained needs {' and '.join(missing)}: pip install {' '.join(missing)}")
        with self._naming_the_model():
            local = self._local_folder()
            self._folder = local or str(hub.fetch(peers, self._model.name, [_SETTINGS]))
            net = self._network()
            positions = getattr(net.config, "max_position_embeddings", None)
            self._vocabulary = len(net.get_input_embeddings().weight)
            files = [file for pattern in _UNCHANGED for file in Path(self._folder).glob(pattern)]
            self._unchanged = {file.name: file.read_text("utf-8-sig") for file in files}
        try:
            self._with_adapters(net)
        except ValueError:  # PEFT rejects this layer of a state-space model, whose kernel reads its weight directly.
            self._without_adapters = ["out_proj"]
        if positions is not None and self._model.context > positions:
            raise ValueError(f"model.context={self._model.context} is more than the model's {positions} positions.")
        if self.config["action"] == "plan":
            return
        self._prepare_text(positions)
        with self._naming_the_model():
            if local is None:
                hub.fetch(peers, self._model.name, _WEIGHTS, revision=os.path.basename(self._folder))
            self.module()  # This checks the weights' names and shapes.

    def _prepare_text(self, positions: int | None) -> None:
        """Checks the prompt and the corpus, and shortens the samples if the held-out text has too few tokens."""
        with self._naming_the_model():
            tokenizer = self._tokenizer()
        prompt = tokenizer(self._model.prompt).input_ids if self._model.prompt else []
        if positions is not None and len(prompt) >= positions:
            raise ValueError(
                f"model.prompt has {len(prompt)} tokens, and the model only {positions} positions. Shorten it."
            )
        has_end = tokenizer.eos_token is not None and tokenizer.eos_token_id < self._vocabulary
        separator = tokenizer.eos_token if has_end else "\n\n"
        self.corpus = Corpus(self.config["data"]["path"], separator.encode(), (*JSON_LINES, ".json"))
        splits = self._passages(tokenizer)
        splits[0].checked(prompt)
        self.sample_length = min(len(each.tokens(0)) if len(each) else 0 for each in splits)
        if self.sample_length < _LEAST_TOKENS:
            raise self.too_short(f"{HELD_OUT * _LEAST_TOKENS} tokens")

    @contextmanager
    def _naming_the_model(self) -> Iterator[None]:
        """Shortens an error of the Hugging Face libraries to its first line, and says which model caused it."""
        try:
            yield
        except (PeerError, DistError):
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__
            raise ValueError(
                f"model.name: cannot use {self._model.name}: {cause}. Give the name of a causal language model on the "
                "Hugging Face hub, or a folder from `save_pretrained`."
            ) from error

    def _local_folder(self) -> str | None:
        name = os.path.expanduser(self._model.name)
        if os.path.isdir(name):
            return os.path.abspath(name)
        if name.startswith((".", "/")):
            raise FileNotFoundError("there is no such folder")
        return None

    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self._folder)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes up an empty tokenizer.
            raise ValueError("it has no tokenizer")
        return tokenizer

    def _network(self) -> Any:
        """Builds the model on the meta device."""
        from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModelForCausalLM, logging

        logging.set_verbosity_error()
        config = AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
        if getattr(config, "is_decoder", None) is False and type(config) in MODEL_FOR_MASKED_LM_MAPPING:
            raise ValueError("it is an encoder, which sees the tokens that it is to predict")
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    def _with_adapters(self, net: Any) -> Any:
        if not (rank := self._model.lora_rank):
            return net
        from peft import LoraConfig, get_peft_model

        layers: dict[str, Any] = {"target_modules": "all-linear", "exclude_modules": self._without_adapters}
        return get_peft_model(net, LoraConfig(r=rank, lora_alpha=2 * rank, **layers))

    def _passages(self, tokenizer: Any) -> list[Passages]:
        """Returns the samples to train on, and those that are held out."""
        return [Passages(self.corpus, each, tokenizer, self.sample_length, self._vocabulary) for each in self.splits()]

    def meta_module(self) -> LanguageModel:
        return LanguageModel(self._with_adapters(self._network()), self._rate)

    def module(self) -> LanguageModel:
        load_weights(net := self._network(), self._folder)
        held_out, prompt = self._passages(self._tokenizer())[1], self._model.prompt
        tokens = held_out.tokenizer(prompt).input_ids if prompt else held_out.tokens(0)[:_PROMPT_TOKENS]
        return LanguageModel(self._with_adapters(net), self._rate, tokens)

    def data(self) -> Text:
        training, held_out = self._passages(self._tokenizer())
        tested = min(-(-len(held_out) // (BYTES_PER_TOKEN * self.sample_length)), _MOST_TESTED)
        return Text(training, held_out, self.global_batch, tested, self.config["seed"])

    def finish(self, module: LanguageModel, metrics: dict[str, float], folder: Path) -> None:
        """Prints the results of the last test, and after `fit` saves the model in `folder`. All ranks call this."""
        trained, loss = self.config["action"] == "fit", metrics["test_loss"]
        self.show("after" if trained else "now", module, loss)
        if trained:
            rank_zero_only(print)(f"The held-out loss went from {metrics['test_loss_before']:.4f} to {loss:.4f}.")
            save_weights(module.net.merge_and_unload() if self._model.lora_rank else module.net, folder)
            self._save_settings(folder)

    @rank_zero_only
    def _save_settings(self, folder: Path) -> None:
        self._tokenizer().save_pretrained(folder)
        for name, text in self._unchanged.items():
            storage.write_text(folder / name, text)

    @rank_zero_only
    def show(self, when: str, module: LanguageModel, loss: float) -> None:
        """Prints the held-out loss, and how the module has continued the prompt."""
        tokenizer, added = self._tokenizer(), module.continued[len(module.prompt) :]
        end = added.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in added else None
        prompt, rest = tokenizer.decode(module.prompt), tokenizer.decode(added[:end])
        print(f"Held-out loss {when}: {loss:.4f}. It continues {prompt!r} with\n  {rest!r}", flush=True)
