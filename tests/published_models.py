"""python -m tests.published_models [NAME ...] fine-tunes models from the Hub, and converts them.

Each output must give what the live model gives. It downloads over 1 GB, so no test runs it.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from huggingface_hub import snapshot_download

import ckptconv
from tests.support.environments import RECIPES, offline, python_of
from tests.support.gguf_files import greedy_text

# Each model, with the tasks that it is trained for: the one that it was published for, and another.
TASKS = {
    "google-bert/bert-base-uncased": ["MaskedLM", "SequenceClassification"],
    "FacebookAI/roberta-base": ["MaskedLM", "SequenceClassification"],
    "google-t5/t5-small": ["Seq2SeqLM"],
}
PEFT_TASKS = {"SequenceClassification": "SEQ_CLS", "Seq2SeqLM": "SEQ_2_SEQ_LM"}
ALPHA = 12
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def outputs(model, tokenizer):
    batch = tokenizer(["The weights come out as they went in."], return_tensors="pt")
    if model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = batch["input_ids"]
    return model.eval()(**batch).logits


def take_a_step(model, tokenizer):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=3e-4)
    outputs(model, tokenizer).square().mean().backward()
    optimizer.step()


def check(source, live, auto, **options):
    report = ckptconv.convert(source, "out", force=True, sync=False, **options)
    model, info = auto.from_pretrained("out", output_loading_info=True)
    assert not info["missing_keys"] and not info["mismatched_keys"], info
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    with torch.no_grad():
        got, wanted = outputs(model, tokenizer), outputs(live, tokenizer)
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-3)
    if "merge_lora" not in options:
        torch.testing.assert_close(model.state_dict(), live.state_dict(), rtol=0, atol=0)
    print(f"  {source:14} differs by {(got - wanted).abs().max():.1g}", *report.warnings)


def check_task(base, task):
    auto = getattr(transformers, f"AutoModelFor{task}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = auto.from_pretrained(base)
    take_a_step(model, tokenizer)
    torch.save(model.state_dict(), "full.pt")
    check("full.pt", model, auto, base=base)
    torch.save({"state_dict": model.state_dict(prefix="model.")}, "wrapped.ckpt")
    check("wrapped.ckpt", model, auto, base=base)

    settings = {"target_modules": "all-linear", "task_type": PEFT_TASKS.get(task)}
    model = peft.get_peft_model(
        auto.from_pretrained(base), peft.LoraConfig(lora_alpha=ALPHA, **settings)
    )
    take_a_step(model, tokenizer)
    model.save_pretrained("adapter")
    check("adapter", model, auto, base=base, merge_lora=True)
    torch.save(model.state_dict(), "lora.pt")
    check("lora.pt", model, auto, base=base, merge_lora=True, lora_alpha=ALPHA)


def check_in_llama_cpp(base):
    """After a step under ZeRO-3, llama.cpp says what the live model says."""
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    recipe = [RECIPES / "zero_chat_step.py", base, "."]
    offline(python_of("ds"), *launch, *recipe, env={"DS_ACCELERATOR": "cpu"})
    said = json.loads(Path("said.json").read_text())
    ckptconv.convert("run", "out.gguf", base=base, dtype="float32", strict=True)
    assert ckptconv.diff("run", "out.gguf").equal
    assert not ckptconv.diff(base, "out.gguf", atol=1e-5).equal
    assert greedy_text("out.gguf", said["prompt"], len(said["ids"])) == said["text"]
    print(f"  llama.cpp says {said['text']!r} too")


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or [*TASKS, CHAT_MODEL]:
        files = ["*.json", "*.txt", "*.model", "*.safetensors"]
        base = snapshot_download(name, allow_patterns=files)
        for task in TASKS.get(name, ["GGUF"]):
            print(name, task, flush=True)
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                if name == CHAT_MODEL:
                    check_in_llama_cpp(base)
                else:
                    check_task(base, task)


if __name__ == "__main__":
    main()
