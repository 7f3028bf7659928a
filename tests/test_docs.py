"""The manual's examples run, and its links and names lead somewhere, on whatever pages it has."""

import itertools
import pkgutil
import re
import shlex
import shutil

import pytest
import typer

from core.cli.app import app
from core.cuda import compiler
from core.discovery.plugins import discover
from support import ROOT
from support.manual import PAGES, Page, quotes, spans
from support.models import write_tokenizer

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU, OUTPUT = "needs a GPU", "output"
COMMANDS = typer.main.get_command(app).commands
CONFIGS = ROOT / "benchmarks/configs"
SLOW = {"bench", "chat", "check", "report", "serve", "tune"}

each_page = pytest.mark.parametrize("page", PAGES, ids=str)


def examples(page, language, comments=("",)):
    """Those blocks, each with the output that the page shows for it."""
    return [
        (block, after.code.strip("\n") if after and after.comment == OUTPUT else "")
        for block, after in itertools.pairwise([*page.blocks, None])
        if block.language == language and block.comment in comments
    ]


def case(page, blocks, *marks):
    code = "".join(block.code for block, _ in blocks)
    marks += (pytest.mark.hub,) * (HUB_MODEL in code)
    if re.search(r"cuda\.(compile|Kernel)", code):
        marks += (pytest.mark.skipif(compiler.version() is None, reason="needs NVRTC"),)
    return pytest.param(page, blocks, id=f"{page}:{blocks[-1][0].line}", marks=marks)


def scripts():
    for page in PAGES:
        anywhere, whole = examples(page, "python"), examples(page, "python", ("", GPU))
        if anywhere:
            yield case(page, anywhere)
        if whole != anywhere:
            yield case(page, whole, pytest.mark.gpu)


def command_lines(code, programs=("archfit",)):
    """The arguments of each line that runs ours."""
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(re.sub(r"^(\w+=\S+ )+", "", line), comments=True)
        ours = [at for at, word in enumerate(words) if word.endswith(("archfit", "core.cli"))]
        if ours and words[0].endswith(programs):
            yield words[ours[0] + 1 :]


def cheap_lines(block):
    return [words for words in command_lines(block.code) if words[0] not in SLOW]


def shell_examples():
    for page in PAGES:
        for block, output in examples(page, "sh"):
            if cheap_lines(block):
                yield case(page, [(block, output)])


@pytest.fixture
def reader(request, tmp_path, monkeypatch):
    """A folder to try things in, from which only a `hub` test reaches the hub."""
    (folder := tmp_path / "reader").mkdir()
    (folder / "benchmarks").symlink_to(ROOT / "benchmarks")
    monkeypatch.chdir(folder)
    if not request.node.get_closest_marker("hub"):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture(scope="module")
def small_model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("qwen3")[0], tmp_path_factory.mktemp("manual") / "model")
    write_tokenizer(folder)
    return folder


@pytest.mark.parametrize(("page", "blocks"), list(scripts()))
def test_python_runs(page, blocks, reader, capsys):
    names = {"__name__": "__main__"}
    for block, output in blocks:
        exec(compile("\n" * (block.line - 1) + block.code, page.path, "exec"), names)
        assert quotes(output, capsys.readouterr().out)


@pytest.mark.parametrize(("page", "blocks"), list(shell_examples()))
def test_cheap_commands_run(page, blocks, reader, archfit, small_model):
    ((block, output),) = blocks
    printed = ""
    for command, *arguments in cheap_lines(block):
        if command == "generate":
            arguments = [small_model, *arguments[1:], "--max-new-tokens", 2]
        elif arguments[:1] == ["MODEL"]:
            arguments[0] = small_model
        elif arguments and (config := CONFIGS / arguments[0].split("/")[-1]).is_dir():
            arguments[0] = config  # for a hub model of that name too
        status, out, err = archfit(command, *arguments)
        assert status == 0, err
        printed += out
    assert quotes(output, printed)


@each_page
def test_no_block_goes_unchecked(page):
    for before, block in itertools.pairwise([None, *page.blocks]):
        kind, _, name = block.comment.rpartition(" ")
        if kind == "from":
            assert block.code in (ROOT / name).read_text()
        elif kind == "run by":
            assert page.path.name in (ROOT / name).read_text()
        elif block.comment == OUTPUT:
            assert before.language == "python" or cheap_lines(before)
            assert before.comment in ("", GPU)
        else:
            assert block.comment in ("", GPU)
            assert block.language in ("python", "sh", "text")
            if block.language == "python":  # even where it cannot run
                compile(block.code, page.path, "exec")


def flags_of(command):
    return {flag for each in command.params for flag in each.opts + each.secondary_opts}


@each_page
def test_commands_and_flags_are_the_real_ones(page):
    shell = "".join(block.code for block in page.blocks if block.language == "sh")
    for command, *arguments in command_lines(shell, ("archfit", "torchrun", "python")):
        COMMANDS[command].make_context(command, arguments)

    # In a sentence, a command may lack its arguments. Other programs' flags have an example.
    anyones = {"--help", *re.split(r"[\s=]", shell)}.union(*map(flags_of, COMMANDS.values()))
    for span in spans(page.prose):
        flags = set(re.findall(r"--[a-z][\w-]*", span))
        if command := re.match(r"archfit (\w+)", span):
            assert flags <= flags_of(COMMANDS[command[1]]), span
        elif span.startswith("--"):
            assert flags <= anyones, span


@pytest.fixture(scope="module")
def plugins():
    """Each one's backends and options."""
    return {
        plugin.name: {name for o in plugin.offers for name in (o.backend.name, *o.backend.options)}
        for plugin in discover()
    }


@each_page
def test_names_exist(page, plugins):
    for span in spans(page.prose):
        for plugin, name in re.findall(rf"(?<![\w./])({'|'.join(plugins)})\.(\w+)", span):
            assert name in plugins[plugin] or name == "py", span
        # The first is a file, and the second a name in plans.
        if (name := re.match(r"core(\.\w+)+", span)) and span not in ("core.py", "core.resident"):
            pkgutil.resolve_name(name[0])


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.prose)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def links(page):
    """The file and the anchor of each one within the repository."""
    for name, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.prose):
        yield (page.path.parent / name).resolve() if name else page.path, anchor


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(Page.at(path)), path


def test_every_page_is_linked_from_another():
    linked = {path for page in PAGES for path, _ in links(page) if path != page.path}
    linked |= {path / "README.md" for path in linked} | {ROOT / "README.md"}
    assert [str(page) for page in PAGES if page.path not in linked] == []
