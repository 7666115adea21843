"""Real trainers at their defaults, on a tiny Qwen3. Each takes three steps and gives its losses."""

import datasets
import tokenizers
import torch
import transformers
from tiny_models import QWEN3

WORDS = [f"w{number}" for number in range(29)]
LAYERS = 3
SHORT = {"max_steps": 3, "logging_steps": 1, "learning_rate": 1e-2, "save_strategy": "no", "report_to": []}


def tokenizer():
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>")


def loaded_model(folder):
    """As from_pretrained gives it, with its cache on and the kernels library at work."""
    if not (folder / "config.json").exists():
        config = {**QWEN3.config, "num_hidden_layers": LAYERS, "use_cache": True}
        torch.manual_seed(0)
        transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**config)).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def texts(start=0):
    return [
        " ".join(WORDS[(start + row * step) % 29] for step in range(3 + row * 5 % 11)) + " "
        for row in range(24)
    ]


def losses(trainer):
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def transformers_trainer(model, folder, **options):
    words = tokenizer()
    data = datasets.Dataset.from_dict(dict(words(texts())))
    collator = transformers.DataCollatorForLanguageModeling(words, mlm=False)
    arguments = transformers.TrainingArguments(folder, **SHORT, **options)
    return losses(transformers.Trainer(model, arguments, data_collator=collator, train_dataset=data))


def trl_trainer(method, columns, model, folder, settings=(), **others):
    import trl

    # TRL trains in bfloat16 by default, which transformers allows on a CPU only if that is asked for by name.
    arguments = getattr(trl, f"{method}Config")(folder, use_cpu=True, **SHORT | dict(settings))
    data = datasets.Dataset.from_dict(columns)
    trainer = getattr(trl, f"{method}Trainer")
    return losses(trainer(model, args=arguments, train_dataset=data, processing_class=tokenizer(), **others))


def sft(model, folder):
    return trl_trainer("SFT", {"text": texts()}, model, folder)


def dpo(model, folder):
    return trl_trainer("DPO", {"prompt": texts(), "chosen": texts(1), "rejected": texts(2)}, model, folder)


def grpo(model, folder, **settings):
    def reward(completions, **_):
        return [completion.count("1") for completion in completions]

    settings["max_completion_length"] = 5
    return trl_trainer("GRPO", {"prompt": texts()}, model, folder, settings, reward_funcs=reward)
