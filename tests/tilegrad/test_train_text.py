"""`tilegrad train --model gpt`."""

import gzip
import json
import math

import pytest

from tilegrad.cli import main
from tilegrad.cli.train.language import Language, read_text
from tilegrad.cli.train.settings import Settings

from .test_train import default_device_is_restored, refused, status  # noqa: F401

TEXT = "Grüße aus der Ferne,\nund aus der Nähe.\n"


def test_gpt_learns_a_text_and_prints_a_sample(tmp_path, capsys):
    (path := tmp_path / "book.txt").write_text(TEXT * 40, "utf-8")
    options = "--model", "gpt", "--data", path, "--batch-size", 4, "--epochs", 5, "--json"
    assert status(*options, "--out", tmp_path) == 0
    *output, last = capsys.readouterr().out.splitlines()
    assert json.loads(last)["test_loss"] < math.log(len(set(TEXT.encode())))
    assert "aus" in "".join(output[output.index("sample:") :])

    prompt = TEXT * 2  # longer than the context, so no more kernels are compiled
    assert main(["predict", str(tmp_path), prompt, "--length", "60"]) == 0
    text = capsys.readouterr().out
    assert text.startswith(prompt)
    assert "aus" in text.removeprefix(prompt)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "book.txt").write_text(TEXT, encoding, newline=newline)
    assert read_text(path) == TEXT.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_text_that_is_not_utf8_is_named(tmp_path, encoding):
    (path := tmp_path / "book.txt").write_text("Hallo,\n" + TEXT, encoding)
    notes = Language(Settings("gpt", str(path), 1, 4, 0.1, 0, None)).summary[1:]
    expected = ["line 2 is not UTF-8: its bytes are learnt as they are"]
    assert notes == ([] if encoding == "utf-8" else expected)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"short", "has 5 bytes of text"),
        (gzip.compress(TEXT.encode()), "holds zero bytes"),
        (TEXT.encode("utf-16")[:-1], "truncated or damaged"),
    ],
    ids=["short", "packed", "cut"],
)
def test_what_is_no_text_is_refused(tmp_path, refused, contents, message):  # noqa: F811
    (path := tmp_path / "book.txt").write_bytes(contents)
    refused(message, "--model", "gpt", "--data", path)


def test_a_missing_text_is_refused(tmp_path, refused):  # noqa: F811
    refused("needs a text file: --data FILE", "--model", "gpt")
    refused("cannot read .*Is a directory", "--model", "gpt", "--data", tmp_path)
