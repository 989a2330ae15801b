"""The command's task for `model=pretrained`: it fine-tunes a causal language model of transformers."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only
from torch.distributed import DistError

from lightning_mp.app import hub
from lightning_mp.app.corpus import Corpus
from lightning_mp.app.language_model import BYTES_A_TOKEN, LanguageModel, Passages
from lightning_mp.app.peers import PeerError, Peers
from lightning_mp.app.task import Task, read_text_settings
from lightning_mp.app.text import HELD_OUT, Text, parts_of, too_short
from lightning_mp.checkpoint import storage
from lightning_mp.checkpoint.export import save_weights
from lightning_mp.checkpoint.weights import load_weights
from lightning_mp.run.config import count, number, whole_number

_RATE, _RATE_OF_LORA = 5e-5, 5e-4
_MOST_TESTED, _LEAST_TOKENS, _PROMPT_TOKENS = 256, 8, 12
_SETTINGS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]  # of the model and its tokenizer
_UNCHANGED = ["generation_config.json", "*processor*.json", "chat_template.json"]  # go with the tuned model as they are
_WEIGHTS = [["model*.safetensors"], ["pytorch_model*.bin"]]  # the first kind that the model has


@dataclass(frozen=True)
class Pretrained:
    """The keys of `model`."""

    name: str
    lora_rank: int
    context: int
    prompt: str | None


class PretrainedTask(Task):
    has_weights, prints_results, steps_a_refresh = True, True, 1
    outputs = ("model",)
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
        self.global_batch = read_text_settings(config)
        if config["trainer"].get("limit_test_batches") == 0:
            raise ValueError("model=pretrained reports the held-out loss, so trainer.limit_test_batches cannot be 0.")
        rate = config["learning_rate"]
        self._rate = config["learning_rate"] = (
            (_RATE_OF_LORA if rank else _RATE) if rate is None else number("learning_rate", rate)
        )

    def prepare(self, peers: Peers) -> None:
        needed = ["transformers", "safetensors", *["peft"] * bool(self._model.lora_rank)]
        if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
            raise ImportError(f"model=pretrained needs {' and '.join(missing)}: pip install {' '.join(missing)}")
        path = self.config["data"]["path"]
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
        except ValueError:  # PEFT refuses this layer of a state-space model, whose kernel reads its weight directly
            self._without_adapters = ["out_proj"]
        if positions is not None and self._model.context > positions:
            raise ValueError(f"model.context={self._model.context} is more than the model's {positions} positions.")
        if self.config["action"] == "plan":
            return
        with self._naming_the_model():
            tokenizer = self._tokenizer()
        prompt = tokenizer(self._model.prompt).input_ids if self._model.prompt else []
        if positions is not None and len(prompt) >= positions:
            raise ValueError(
                f"model.prompt has {len(prompt)} tokens, and the model only {positions} positions. Shorten it."
            )
        has_end = tokenizer.eos_token is not None and tokenizer.eos_token_id < self._vocabulary
        self._corpus = Corpus(path, (tokenizer.eos_token if has_end else "\n\n").encode(), needs_text=True)
        parts = self._passages(tokenizer)
        parts[0].checked(prompt)
        length = min(len(each.tokens(0)) if len(each) else 0 for each in parts)
        if length < _LEAST_TOKENS:
            raise too_short(self._corpus, f"{HELD_OUT * _LEAST_TOKENS} tokens")
        self._model = replace(self._model, context=length)
        with self._naming_the_model():
            if local is None:
                hub.fetch(peers, self._model.name, _WEIGHTS, revision=os.path.basename(self._folder))
            self.module()  # which checks the weights' names and shapes

    @contextmanager
    def _naming_the_model(self) -> Iterator[None]:
        """The libraries' errors run over many lines."""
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
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes up an empty one
            raise ValueError("it has no tokenizer")
        return tokenizer

    def _network(self) -> Any:
        """On the meta device."""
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
        """Those to train on, and those that are held out."""
        corpus = self._corpus
        return [Passages(corpus, part, tokenizer, self._model.context, self._vocabulary) for part in parts_of(corpus)]

    def outline(self) -> LanguageModel:
        return LanguageModel(self._with_adapters(self._network()), self._rate)

    def module(self) -> LanguageModel:
        load_weights(net := self._network(), self._folder)
        held_out, prompt = self.data().held_out, self._model.prompt
        assert isinstance(held_out, Passages)
        tokens = held_out.tokenizer(prompt).input_ids if prompt else held_out.tokens(0)[:_PROMPT_TOKENS]
        return LanguageModel(self._with_adapters(net), self._rate, tokens)

    def data(self) -> Text:
        length, config = self._model.context, self.config
        training, held_out = self._passages(self._tokenizer())
        tested = min(-(-len(held_out) // (BYTES_A_TOKEN * length)), _MOST_TESTED)
        return Text(training, held_out, config["data"]["batch_size"], tested, config["seed"])

    def for_advice(self) -> tuple[Any, torch.Tensor]:
        return self.outline(), torch.zeros(self.config["data"]["batch_size"], self._model.context, dtype=torch.int64)

    def before_fit(self, test: Callable[[], tuple[Any, dict[str, float]]]) -> dict[str, float]:
        module, metrics = test()
        self._show("before", module, metrics)
        return {"test_loss_before": metrics["test_loss"]}

    def finish(self, module: Any, metrics: dict[str, float], folder: Path) -> None:
        trained = self.config["action"] == "fit"
        self._show("after" if trained else "now", module, metrics)
        if "test_loss_before" in metrics:
            rank_zero_only(print)(
                f"The held-out loss went from {metrics['test_loss_before']:.4f} to {metrics['test_loss']:.4f}."
            )
        if trained:
            save_weights(module.net.merge_and_unload() if self._model.lora_rank else module.net, folder / "model")
            self._save_settings(folder / "model")

    @rank_zero_only
    def _save_settings(self, folder: Path) -> None:
        self._tokenizer().save_pretrained(folder)
        for name, text in self._unchanged.items():
            storage.write_text(folder / name, text)

    @rank_zero_only
    def _show(self, when: str, module: LanguageModel, metrics: dict[str, float]) -> None:
        tokenizer, added = self._tokenizer(), module.continued[len(module.prompt) :]
        end = added.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in added else None
        prompt, rest = tokenizer.decode(module.prompt), tokenizer.decode(added[:end])
        print(f"Held-out loss {when}: {metrics['test_loss']:.4f}. It continues {prompt!r} with\n  {rest!r}", flush=True)
