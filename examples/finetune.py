"""Fine-tunes a pretrained language model on a text file, and prints the perplexity it reaches.

With no file, it learns Python's own reference manual. Kill it at any time: started again, it goes
on from its checkpoint.
"""

import argparse
import functools
import math
import re
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainkit_estimator import Trainer
from trainkit_progress import PauseAwareTqdm

PADDING = -100  # The label that cross_entropy ignores.
LONGEST = 128  # Tokens to predict in one piece.
BATCH_SIZE = 4
ACCUMULATE = 2


def read_pieces(text, tokenizer):
    """Return each distinct paragraph's tokens. A long one is cut into pieces that share a token."""
    text = re.sub(r"[ \t]+\n", "\n", unicodedata.normalize("NFC", text))  # What nobody sees.
    paragraphs = dict.fromkeys(part.strip() for part in re.split(r"\n\s*\n", text))
    mark = [tokenizer.eos_token_id]
    pieces = []
    for paragraph in filter(None, paragraphs):
        tokens = tokenizer(paragraph, add_special_tokens=False, verbose=False)["input_ids"]
        tokens = torch.tensor(mark + tokens + mark)
        pieces += [tokens[at : at + LONGEST + 1] for at in range(0, len(tokens) - 1, LONGEST)]
    return pieces


def split(pieces):
    """Hold back the text's end: a twentieth, or 100 pieces at most, for validation and for test."""
    held = min(len(pieces) // 20, 100)
    return pieces[: -2 * held], pieces[-2 * held : -held], pieces[-held:]


def padded(pieces, **options):
    pad = functools.partial(pad_sequence, batch_first=True, padding_value=PADDING)
    return DataLoader(pieces, BATCH_SIZE, collate_fn=pad, **options)


def compute_loss(net, tokens):
    inputs = tokens[:, :-1]
    labels = tokens[:, 1:]
    logits = net(inputs.clamp(min=0), attention_mask=inputs != PADDING, use_cache=False).logits
    count = (labels != PADDING).sum()
    return {
        "loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()),
        "weight": count,  # So that each token counts alike, in whichever batch it is.
        "accuracy": (logits.argmax(-1) == labels).sum() / count,
    }


def new_trainer(epochs, steps, learning_rate, **options):
    updates = epochs * math.ceil(steps / ACCUMULATE)
    warm_up = max(updates // 10, 1)

    def factor(update):
        return min((update + 1) / warm_up, (updates - update) / (updates - warm_up + 1))

    return Trainer(
        epochs,
        seed=0,
        compute_loss=compute_loss,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, learning_rate),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, factor),
        scheduler_every="update",
        clip_gradient=1.0,
        accumulate_batches=ACCUMULATE,
        steps_per_epoch=steps,
        **options,
    )


def report(when, means):
    perplexity = math.exp(means["loss"])
    print(f"{when}: perplexity {perplexity:.2f}, next token right {means['accuracy']:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "file", nargs="?", type=Path, help="UTF-8 text; empty lines part paragraphs"
    )
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a hub's name, or a folder"
    )
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=40, help="batches between two validations")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for what is written")
    args = parser.parse_args()

    try:
        text = args.file.read_text("utf-8-sig") if args.file else "\n\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"file must be text that is saved as UTF-8, got {args.file}: {error}")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    pieces = read_pieces(text, tokenizer)
    if len(pieces) < 20:
        parser.error(
            f"{args.file} makes {len(pieces)} pieces of text, and 20 are needed: give more"
        )
    training, validation, test = split(pieces)

    name = f"{Path(args.model).name}-{args.file.stem if args.file else 'python'}"
    trainer = new_trainer(
        args.epochs,
        args.steps,
        args.learning_rate,
        device=args.device,
        progress=functools.partial(PauseAwareTqdm, log_interval=30),
        checkpoint_path=args.out / f"{name}.pt",
    )
    net = AutoModelForCausalLM.from_pretrained(args.model).float()
    report("Before", trainer.evaluate(net, padded(test)))
    net.train()  # It came in eval mode.
    trainer.fit(net, padded(training, shuffle=True), padded(validation))
    report("After", trainer.evaluate(net, padded(test)))
    net.save_pretrained(args.out / name)
    tokenizer.save_pretrained(args.out / name)
    print(f"Wrote {args.out / name}")


if __name__ == "__main__":
    main()
