import random

import pytest

from relume._ini import MAX_SIZE_BYTES, CombConfig, parse
from relume.errors import CheckpointError

TEXT = """\
partner_group_size = 3
xor_group_size = 5
cp_path = /Scratch/{node}
cp_history = 1
consider_ranks_per_node = 0
"""
CONFIG = CombConfig(
    partner_group_size=3,
    xor_group_size=5,
    cp_path="/Scratch/{node}",
    cp_history=1,
    consider_ranks_per_node=False,
)
UNTIDY = """\
; café
[Checkpoints]  # a section
  PARTNER_GROUP_SIZE: 3;pairs are too few
Xor_Group_Size\t=\t'5'

[more]
cp_path = “/Scratch/{node}” ; local
cp_history=+01 # one
cp_history = 1
"consider_ranks_per_node" = No"""


def test_defaults():
    assert parse(b"cp_path=x", "a.ini") == CombConfig(
        partner_group_size=2, xor_group_size=4, cp_path="x", cp_history=2, consider_ranks_per_node=True
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_reads_files_as_people_type_them(encoding):
    for text in (TEXT, UNTIDY):
        for line_end in ("\n", "\r\n", "\r"):
            if encoding == "cp1252":
                text = text.replace("“", '"').replace("”", '"')
            assert parse(text.replace("\n", line_end).encode(encoding), "a.ini") == CONFIG


@pytest.mark.parametrize(
    ("typed", "path"),
    [
        ("/a#b;c", "/a#b;c"),
        ("/a b # c", "/a b"),
        ('"/a #b" # "c"', "/a #b"),
        ("/a=b:c/100%", "/a=b:c/100%"),
        ("/it's", "/it's"),
        ("/données", "/données"),
    ],
)
def test_paths_keep_their_characters(typed, path):
    assert parse(f"cp_path: {typed}".encode(), "a.ini").cp_path == path


@pytest.mark.parametrize(
    ("lines", "redundancy", "archive"),
    [
        ("redundancy: RS: 5 + 3;wide\narchive: s3://bucket/a#1 # far", "rs:5+3", "s3://bucket/a#1"),
        ('redundancy = "Auto"\narchive = "/shared/my run"', "auto", "/shared/my run"),
        ("redundancy = none\narchive = None", "none", None),
        ("archive = off", None, None),
    ],
)
def test_redundancy_and_archive(lines, redundancy, archive):
    config = parse(f"{TEXT}{lines}".encode(), "a.ini")
    assert (config.redundancy, config.archive) == (redundancy, archive)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("xor_groupsize = 4", "unknown key 'xor_groupsize'. Did you mean xor_group_size"),
        ("colour = red", "The keys are partner_group_size, "),
        ("xor_group_size = 2", "from 3 to"),
        ("partner_group_size = 1", "from 2 to"),
        ("cp_history = 0", "from 1 to"),
        ("cp_history = 2.5", "not '2.5'"),
        ("cp_history = 1_0", "not '1_0'"),
        pytest.param("cp_history = " + "9" * 5000, "whole number", id="huge"),
        ("cp_history = # none", "no value"),
        ("consider_ranks_per_node = 2", "true, yes"),
        ("redundancy = raid5", "like .partner:2"),
        ("redundancy = rs:1+3", "K ≥ 2"),
        ("archive = yes", "a folder or a URL"),
        ("archive =", "no value"),
        ("cp_history 3", "expected 'key = value'"),
        ("[open", "expected 'key = value'"),
        ("cp_path = /other", "'/other' here but '/a' on line 1"),
        ('cp_path = "/a', "no closing quote"),
        ('cp_path = "/a" b', "follows the quoted value"),
        ("cp_path = /a\0", "control character"),
    ],
)
def test_errors_give_the_line(line, message):
    with pytest.raises(CheckpointError, match=rf"^a\.ini, line 3: .*{message}"):
        parse(f"cp_path = /a\r\n\r\n{line}\r\n".encode(), "a.ini")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "does not set cp_path"),
        (TEXT.encode("utf-16")[:-1], "UTF-16"),
        (b"#" * (MAX_SIZE_BYTES + 1), "over"),
    ],
    ids=["empty", "cut", "huge"],
)
def test_unusable_files(data, message):
    with pytest.raises(CheckpointError, match=message):
        parse(data, "a.ini")


def test_any_bytes_give_a_config_or_a_printable_error():
    generator = random.Random(0)
    outcomes = set()
    for _ in range(3000):
        data = bytearray(generator.choice([TEXT, UNTIDY]).encode(generator.choice(["utf-8", "utf-16"])))
        for _ in range(generator.randrange(1, 5)):
            start = generator.randrange(len(data))
            noise = generator.choice([generator.randbytes(2), bytes([generator.choice(b"\"'#;=:[]\n\0 -")])])
            data[start : start + generator.randrange(4)] = noise
        try:
            config = parse(bytes(data), "a.ini")
        except CheckpointError as error:
            assert str(error).encode().startswith(b"a.ini")
            outcomes.add("error")
        else:
            assert config.cp_path and config.xor_group_size >= 3 and config.cp_history >= 1
            outcomes.add("config")
    assert outcomes == {"error", "config"}
