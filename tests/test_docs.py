"""The examples in the README and the manual run, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from onnx_helpers import oh
from onnx_helpers.grad.registry import USERS
from tests.support import need_opset

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL_MODELS = "yolov8n yolov8n_seg yolo11n yolo11n_dynamic vit_s14 whisper_encoder minilm minilm_int8 piper_tts"


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(USERS.clear)  # a page registers a gradient
    oh.save(oh.sample_model(), "model.onnx")
    namespace = {}
    need_opset(max(map(int, re.findall(r"opset(?:=|\(\w+, )(\d+)", "".join(examples(page)))), default=0))
    for number, code in enumerate(examples(page), 1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([\w./-]+)[#)]", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def quickstart(*arguments):
    script = ROOT / "examples" / "quickstart.py"
    return subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True, check=False)


def test_the_quickstart_runs_on_the_sample():
    result = quickstart()
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("name", [*SMALL_MODELS.split(), "resnet50", "ppocr_det", "silero_vad"])
def test_the_quickstart_runs_on_a_real_model(corpus, name):
    result = quickstart(corpus(name).path)
    assert result.returncode == 0, result.stdout + result.stderr
