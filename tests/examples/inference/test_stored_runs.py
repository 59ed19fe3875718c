"""A run of any version predicts, exports and resumes, with the preprocessing that it had."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from gluon_mp_examples.segmentation.flags import parse_test_args
from tests.examples.common.test_images import tag
from tests.examples.inference.test_predict import rows

FIXTURES = Path(__file__).parents[1] / "fixtures"
MANUAL = Path(__file__).parents[3] / "docs/export.md"
VERSIONS = ["v1", "v2", "v3"]


@pytest.fixture
def runs(train, voc, version):
    """`run` and `roads` of that version, and a photo whose noise shows how it is resized."""
    shutil.copytree(FIXTURES / f"classify-{version}", "run")
    shutil.copytree(FIXTURES / f"segment-{version}", "roads")
    (voc / "class_names.txt").write_text("sky\nroad\ntree\n")
    noise = np.random.RandomState(0).randint(0, 256, (36, 45, 3)).astype(np.uint8)
    Image.fromarray(noise).save("noise.png")


@pytest.mark.parametrize(("version", "probability"), [("v1", 0.658520), ("v2", 0.629681)])
def test_an_old_run_predicts_what_the_last_release_did(runs, command, probability):
    command("predict run noise.png -o labels.csv")
    assert float(rows()[0]["probability"]) == pytest.approx(probability, abs=2e-4)
    command("predict roads noise.png -o out")
    pixels = np.bincount(np.ravel(Image.open("out/masks/noise.png")))
    np.testing.assert_allclose(pixels, [707, 760, 153], atol=2)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_resumed_run_keeps_its_preprocessing_and_a_new_one_antialiases(runs, command, version):
    command("classify --resume run --num-epochs 9")
    command("segment --resume roads --epochs 7")
    command("classify --weights run --data-dir data --batch-size 4 --num-epochs 1 --save-dir new")
    for run, expected in (("run", version == "v3"), ("roads", version == "v3"), ("new", True)):
        saved = json.loads(Path(run, "args.json").read_text())
        assert (saved["format_version"], saved["antialias"]) == (3, expected)
        assert not Path(run, "previous-1").exists()


@pytest.mark.parametrize(
    ("version", "kind", "mode"),
    [
        *((version, "JPEG", "RGB") for version in VERSIONS),
        *(
            ("v3", *form)
            for form in [("JPEG", "CMYK"), ("WEBP", "RGB"), ("TIFF", "P"), ("GIF", "P")]
        ),
    ],
)
def test_the_manuals_programs_repeat_predict_from_the_export_alone(runs, command, kind, mode):
    noise = np.random.default_rng(0).integers(0, 256, (77, 131, 3), np.uint8)
    Image.fromarray(noise).convert(mode).save("photo.jpg", kind, exif=tag(6))
    shared, classify, segment = re.findall(r"^```py\n(.*?)^```", MANUAL.read_text(), re.M | re.S)

    def run_manual(run, program):
        command(f"export {run} -o model.onnx")
        exec(shared + program, names := {})
        return names

    command("predict run photo.jpg -o labels.csv")
    logits = run_manual("run", classify)["logits"]
    expected = float(rows()[0]["probability"])
    assert np.exp(logits).max() / np.exp(logits).sum() == pytest.approx(expected, abs=1e-5)
    command("predict roads photo.jpg -o out")
    mask = run_manual("roads", segment)["mask"]
    np.testing.assert_array_equal(mask, Image.open("out/masks/photo.png"))
    assert len(np.unique(mask)) > 1


@pytest.mark.parametrize("line", ["classify --use-se", "segment --start-epoch 1"])
def test_a_removed_spelling_is_not_taken_for_another_flag(command, capsys, line):
    with pytest.raises(SystemExit):
        command(line)
    assert f"unrecognized arguments: {line.split()[1]}" in capsys.readouterr().err


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_an_export_is_scored_with_its_runs_preprocessing(runs, command, version):
    command("export roads -o model")
    args = parse_test_args(["--deploy", "--model-prefix", "model"])
    assert (args.antialias, args.base_size, args.crop_size) == (version == "v3", 24, 16)


@pytest.mark.parametrize("version", ["v3"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 3', '"format_version": 4', "upgrade gluon_mp"),
        ('"antialias": true', '"antialias": "false"', "antialias is 'false'; make it true or"),
        ('"input_size": 8', '"input_size": "8"', "make it a whole number"),
        ('"input_size": 8', '"input_size": 8, "input_size": 9', "two values"),
        ('"input_size": 8', '"input_size": 8,', "is damaged"),
    ],
)
def test_arguments_that_could_be_misread_are_named(runs, command, old, new, message):
    Path("run/args.json").write_text(Path("run/args.json").read_text().replace(old, new))
    with pytest.raises(SystemExit, match=rf"args\.json.*{message}"):
        command("predict run noise.png")
