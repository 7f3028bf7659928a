"""`archfit report` writes no user name, host name or path."""

from pathlib import Path

import pytest

from core.cli.report.privacy import Scrubber
from support import reports
from support.fake_plugins import offering

in_empty_folder, unseen = reports.in_empty_folder, reports.unseen


@pytest.fixture
def scrub_as(monkeypatch):
    def scrubber(user, host, home=None):
        for variable in ("USER", "LOGNAME", "SUDO_USER"):
            monkeypatch.setenv(variable, user)
        monkeypatch.setenv("HOME", home or f"/home/{user}")
        monkeypatch.setenv("TRITON_CACHE_DIR", "/srv/Acme Secret Cache")
        monkeypatch.setattr("platform.node", lambda: host)
        return Scrubber(["NVIDIA H200 (sm_90)", "dense.fused"])

    return scrubber


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("no /home/Alice (work)/k.cu here", "no <path> here"),
        ('File "/srv/my secret plans/x y.py", line 3', 'File "<path>", line 3'),
        ("/mnt/big disk/acme/k.cu(12): error", "<path>(12): error"),
        ("at /opt/a.py:12:3: bad", "at <path>:12:3: bad"),
        ("gcc -I/usr/include --out=~/x --in=../up.c", "gcc <path> --out=<path> --in=<path>"),
        ("['/usr/bin/gcc', 'C:\\Users\\Bo B\\k.cu']", "['<path>', '<path>']"),
        ("see https://wiki.acme.example/gpu", "see <path>"),
        ("ALICE cannot use torchinductor_alice", "<user> cannot use torchinductor_<user>"),
        ("alice@den-pc, or den-pc.acme.example:22", "<user>@<host>, or <host>:22"),
        ("in 'secret dir/my kernel.cu' and secret/ab", "in '<path>' and <path>"),
        ("no '/mnt/Bob's files/x y.cu'", "no '<path>'"),
        ("cut short at '/opt/big secret", "cut short at '<path>"),
        ("no ..\\secret\\k.cu", "no <path>"),
        ("/mnt/c/Program Files (x86)/Acme/nvcc failed", "<path> failed"),
        ("/data/run[3]/lr=0.1/k.cu", "<path>"),
        ("/srv/Acme Secret Cache: full", "<path>: full"),
        ("a / b in /x/y", "a / b in <path>"),
        ("malice at 900 GB/s", "malice at 900 GB/s"),
    ],
)
def test_paths_and_names_are_taken_out(scrub_as, text, scrubbed):
    scrub = scrub_as("alice", "den-pc.acme.example", home="/home/Alice (work)")
    assert scrub({"key": [text, 1, None]}) == {"key": [scrubbed, 1, None]}


@pytest.mark.parametrize(("user", "host"), [("a", "b"), ("root", "gpu"), ("dense", "h200")])
def test_a_name_that_is_a_common_word_mangles_nothing(scrub_as, user, host):
    scrub = scrub_as(user, host)
    text = "dense.fused took a square root of b on the GPU, an NVIDIA H200"
    assert scrub(text) == text
    assert scrub(f"{user}@{host} has no /home/{user}/x") == "<user>@<host> has no <path>"


def test_a_file_shows_neither_the_user_nor_the_host(archfit, plug, scrub_as, unseen):
    scrub_as("alice", "den-pc")
    plug("alice", offering("backend()"), project="alice_kernels")
    plug("broken", "raise OSError('alice may not log in on den-pc')")
    assert archfit("report", "--device", "cpu", "--only", "alice", "--only", "broken")[0] == 1
    text = Path("archfit-report.json").read_text()
    assert "<user> may not log in on <host>" in text
    assert "alice" not in text
