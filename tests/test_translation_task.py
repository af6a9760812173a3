"""The English-to-Chinese task."""

import json
import re

import pytest

import parity
from parity_models.translation import recipes
from parity_models.translation.__main__ import main
from parity_models.translation.corpus import read_corpus
from parity_models.translation.vocabulary import Vocabulary

PAIRS = [
    ("Hello, Tom.", "你好\uff0c汤姆。"),
    ('"Go," he said.', "他说走。"),
    ("I am busy.", "我很忙。"),
]


def quoted(cell):
    return '"' + cell.replace('"', '""') + '"'


@pytest.mark.parametrize(
    ("head", "form"),
    [
        ("", lambda a, b: f"{a}\t{b}\n"),
        ("\ufeffMy corpus\r\n\r\nEnglish\t中文\r\n", lambda a, b: f"{a} \t{b}\r\n\t\r\n"),
        ("", lambda a, b: f"{a}\t{b}\tCC-BY 2.0 (France) Attribution: #{len(a)}\n"),
        ("", lambda a, b: f"{len(a)}\t{b}\t7\t{a}\n"),
        ("", lambda a, b: f"{quoted(a)}\t{b}\n"),
        ("en,zh\n", lambda a, b: f"{quoted(a)},{b}\n"),
    ],
)
def test_a_corpus_as_people_save_it(head, form, tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_bytes((head + "".join(form(*pair) for pair in PAIRS)).encode())
    assert read_corpus(path)[0] == PAIRS


def test_a_cell_with_a_line_break(tmp_path):
    (tmp_path / "corpus.tsv").write_text('Go on.\t继续。\n"I am\nbusy."\t我很忙。\n', "utf-8")
    assert read_corpus(tmp_path / "corpus.tsv")[0][1] == ("I am busy.", "我很忙。")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"a\tb\n", "no Chinese"),
        ("a\t你好\n".encode("gbk"), "not UTF-8"),
        ("a 你好\n".encode(), "a tab"),
    ],
)
def test_a_bad_corpus_is_told(content, words, tmp_path):
    (tmp_path / "corpus.txt").write_bytes(content)
    with pytest.raises(parity.UsageError, match=words):
        read_corpus(tmp_path / "corpus.txt")


def test_a_vocabulary_gives_its_sentences_back():
    sentences = [pair[1] for pair in PAIRS]
    vocabulary = Vocabulary(sentences, 10, has_spaces=False)
    assert [vocabulary.decode(vocabulary.encode(each)) for each in sentences] == sentences


def test_a_few_steps_of_the_task(tmp_path):
    assert main(["--steps", "1", "--pairs", "30", "--reports", str(tmp_path)]) == 0
    sections = json.loads((tmp_path / "results.json").read_text())["sections"]
    assert [section["suite"] for section in sections] == ["data", "training", "translations"]
    assert (tmp_path / "translation" / "step-1" / "port.ckpt").exists()


@pytest.mark.nightly
def test_a_loss_that_counts_the_padding_fails_the_task(tmp_path, monkeypatch, capsys):
    def counting(logits, labels):
        return recipes.ops.cross_entropy(logits.flatten(end_dim=1), labels.reshape(-1))

    monkeypatch.setattr(recipes, "mindspore_loss", counting)
    assert main(["--steps", "2", "--pairs", "60", "--reports", str(tmp_path)]) == 1
    assert "loss-padding" in capsys.readouterr().out


@pytest.mark.nightly
def test_the_whole_task_learns_to_translate(tmp_path, capsys):
    assert main(["--reports", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    first, last = map(float, re.search(r"loss (\S+) to (\S+),", printed).groups())
    assert last < first / 10
    assert all(int(n) >= 15 for n in re.findall(r"(\d+) are the corpus's own", printed))
