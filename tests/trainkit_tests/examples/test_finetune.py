"""On a tiny GPT-2 that the tests save and load."""

import copy
import itertools
import re
import sys

import pytest
import torch

transformers = pytest.importorskip("transformers")
import finetune  # noqa: E402
from trainkit_estimator import Trainer  # noqa: E402

from ..estimator.loops import new_process  # noqa: E402

PARAGRAPHS = [f"{n} bottles, naïve. " * (1 + n % 9) for n in range(60)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": finetune.LONGEST}
    config = transformers.GPT2Config(vocab_size=259, bos_token_id=1, eos_token_id=1, **sizes)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def pieces(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return finetune.read_pieces("\n\n".join(PARAGRAPHS), tokenizer)


@pytest.fixture
def run(model, tmp_path, monkeypatch, capsys):
    def run(content, *arguments):
        (tmp_path / "text.txt").write_bytes(content)
        options = f"--model={model}", "--steps=6", "--learning-rate=0.02", "--device=cpu"
        monkeypatch.setattr(sys, "argv", ["finetune.py", "text.txt", *options, *arguments])
        finetune.main()
        return list(map(float, re.findall(r"perplexity ([\d.]+)", capsys.readouterr().out)))

    monkeypatch.chdir(tmp_path)
    return run


def test_each_token_is_predicted_once(pieces):
    expected = sum(len(paragraph.strip().encode()) + 1 for paragraph in PARAGRAPHS)
    assert sum(len(piece) - 1 for piece in pieces) == expected
    assert max(map(len, pieces)) == finetune.LONGEST + 1


def test_spaces_at_a_lines_end_and_the_form_of_an_accent_change_no_token(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    (piece,) = finetune.read_pieces("e\u0301 \t\n b", tokenizer)
    assert tokenizer.decode(piece[1:-1]) == "\xe9\n b"


def test_it_equals_a_hand_written_loop_with_no_padding_and_no_accumulation(model, pieces):
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    ours = transformers.AutoModelForCausalLM.from_pretrained(model, **dropout).double().train()
    theirs = copy.deepcopy(ours)
    finetune.new_trainer(2, 20, 0.01, progress=None).fit(ours, finetune.padded(pieces[:24]))

    optimizer = torch.optim.AdamW(theirs.parameters())
    stream = itertools.cycle(pieces[:24])
    for factor in [0.5, 1, *(left / 19 for left in range(18, 0, -1))]:
        optimizer.zero_grad()
        losses = [
            torch.nn.functional.cross_entropy(
                theirs(p[None, :-1]).logits[0], p[1:], reduction="none"
            )
            for p in itertools.islice(stream, 8)
        ]
        torch.cat(losses).mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 0.01 * factor
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_it_learns_resumes_and_writes_a_model_that_loads(run, tmp_path, caplog):
    text = "\n\n".join(PARAGRAPHS)
    before, after = run(text.encode())
    assert after < before / 5
    new_process()
    assert run(text.encode()) == [before, after]
    assert "Nothing is left to train" in caplog.text
    as_windows_saves_it = text.replace("\n\n", "\r\n \r\n\r\n").encode("utf-8-sig")
    assert run(as_windows_saves_it, "--out=other") == [before, after]
    assert run(text.encode(), f"--model={tmp_path}/out/tiny-text", "--epochs=1")[0] == after


@pytest.mark.parametrize(
    ("content", "message"), [("naïve".encode("cp1252"), "saved as UTF-8"), (b"a", "makes 1 pieces")]
)
def test_a_file_that_will_not_do_is_refused_before_anything_is_written(
    content, message, run, tmp_path, capsys
):
    with pytest.raises(SystemExit):
        run(content)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_model_as_from_pretrained_leaves_it_is_refused(model):
    net = transformers.AutoModelForCausalLM.from_pretrained(model)
    tokens = torch.arange(8).reshape(2, 4)
    batches = [{"input_ids": tokens, "labels": tokens, "id": torch.arange(2)}]
    with pytest.raises(ValueError, match="trained in eval mode"):
        Trainer(1, progress=None).fit(net, batches)
    Trainer(1, progress=None).fit(net.train(), batches)
