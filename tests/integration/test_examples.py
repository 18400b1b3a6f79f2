import re

import jax
import numpy as np
import pytest

import demo
import finetune_llama
import jax_fused
import mamba_lm
import quantize_llama
import quantized_folders
import sharded_training
import tiny_llama
from accuracy import assert_close
from text_data import read_text

TEXT = "Ein Fuchs läuft.\nA fox runs.\n"


@pytest.fixture
def finetune(tmp_path):
    tiny_llama.write_checkpoint(tmp_path)
    (tmp_path / "text").write_text(TEXT * 20, "utf-8")
    sizes = ["--steps=30", "--batch=4", "--length=32", "--learning-rate=0.01", "--sample-tokens=3"]
    command = [str(tmp_path / "text"), f"--model={tmp_path}", *sizes]
    return lambda *flags: finetune_llama.main([*command, *flags])


@pytest.fixture
def quantize(finetune, tmp_path):
    command = [str(tmp_path / "text"), f"--model={tmp_path}", "--length=32"]
    return lambda: quantize_llama.main(command)


def test_the_demo_learns_with_all_three_ops(capsys):
    losses = demo.main(["--steps=20"])
    assert losses[-1] < 0.75 * losses[0]
    reported = set(re.findall(r"fused_(\w+)_backward: (?:xla|triton)", capsys.readouterr().out))
    assert reported == {"attention", "lora_matmul", "selective_scan"}


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
def test_sharded_training_learns_as_one_device_does(capsys):
    losses = sharded_training.main(["--steps=8", "--model=4"])
    assert "2 data x 4 model" in capsys.readouterr().out
    assert losses[-1] < 0.8 * losses[0]
    one_device = sharded_training.main(
        ["--steps=8", "--data=1", "--model=1", "--implementation=xla"]
    )
    np.testing.assert_allclose(losses, one_device, rtol=1e-3)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--model=3", "must divide the 4 heads"), ("--data=99", "needs more than")],
)
def test_a_mesh_that_does_not_fit_gets_a_message(flag, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        sharded_training.main([flag])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("block", mamba_lm.BLOCKS)
def test_mamba_learns_packed_paragraphs_and_ends_one(block, tmp_path, capsys):
    (tmp_path / "text").write_text(f"{TEXT}\n" * 20, "utf-8")
    options = [f"--block={block}", "--steps=40", "--prompt=Ein", "--sample-tokens=40"]
    losses = mamba_lm.main([str(tmp_path / "text"), *options])
    assert losses[-1] < 0.1 * losses[0]
    assert f"Sample: {TEXT.strip()!r}" in capsys.readouterr().out


@pytest.mark.parametrize("block", mamba_lm.BLOCKS)
@pytest.mark.usefixtures("in_full_precision")
def test_mamba_generates_what_it_predicts_for_packed_text(block):
    model, run = mamba_lm.Model(block), jax.jit(mamba_lm.Model.__call__)
    prompts = [b"A fox", b""]
    samples = mamba_lm.generate(model, prompts, 6, temperature=1e-6)
    documents = [[0, *prompt, *x.tolist()] for prompt, x in zip(prompts, samples, strict=True)]
    logits, _ = run(model, np.concatenate(documents)[None])
    np.testing.assert_array_equal(logits.argmax(-1)[0, np.r_[5:11, 12:18]], samples.ravel())
    assert_close(logits[:, 12:], run(model, np.array(documents[1:]))[0])


@pytest.mark.parametrize(("text", "message"), [(None, "No such file"), ("\n\n", "has 0 tokens")])
def test_mamba_names_a_bad_file(tmp_path, capsys, text, message):
    if text:
        (tmp_path / "text").write_text(text)
    with pytest.raises(SystemExit, match="1"):
        mamba_lm.main([str(tmp_path / "text")])
    assert message in capsys.readouterr().err


def test_finetuning_learns(finetune, capsys):
    losses = finetune()
    assert re.search("Before: .*After: ", capsys.readouterr().out, re.DOTALL)
    assert losses[-1] < 0.6 * losses[0]


@pytest.mark.parametrize(
    ("kernel", "steps"), [("interpret", 4), pytest.param("triton", 30, marks=pytest.mark.gpu)]
)
def test_finetuning_on_kernels_follows_the_xla_path(finetune, capsys, kernel, steps):
    def losses(implementation):
        found = finetune(f"--implementation={implementation}", f"--steps={steps}")
        assert f"fused_attention: {implementation}" in capsys.readouterr().out
        return np.array(found)

    actual, expected = losses(kernel), losses("xla")
    np.testing.assert_allclose(actual, expected, atol=0.05 * (expected[0] - expected[-1]))


@pytest.mark.parametrize("dtype", ["nf4", pytest.param("mxfp4", marks=pytest.mark.gpu)])
def test_finetuning_learns_on_a_base_that_it_quantises(finetune, capsys, dtype):
    losses = finetune(f"--quantize={dtype}")
    assert "fused_linear_cross_entropy" in capsys.readouterr().out
    assert losses[-1] < 0.6 * losses[0]


def test_finetuning_learns_on_a_quantised_checkpoint(finetune, tmp_path, capsys):
    tensors = dict(jax_fused.checkpoints.load(tmp_path))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts, _, config = quantized_folders.gptq(*tensors.pop(name).T.shape, shuffles=True)
        tensors |= {name.replace("weight", end): x for end, x in parts.items()}
    quantized_folders.save(tmp_path / "model.safetensors", tensors)
    tiny_llama.write_config(tmp_path, quantization_config=config)
    losses = finetune()
    assert losses[-1] < 0.7 * losses[0]
    with pytest.raises(SystemExit, match="1"):
        finetune("--quantize=nf4")
    assert "quantised already" in capsys.readouterr().err


def test_an_output_that_cannot_be_written_is_refused_before_training(finetune, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        finetune(f"--output={tmp_path / 'text' / 'adapter'}")
    printed = capsys.readouterr()
    assert "Not a directory" in printed.err
    assert "Before" not in printed.out


def test_each_way_to_quantise_loses_a_little(quantize):
    results = quantize()
    errors = {way: np.median(x[0]) for way, x in results.items()}
    assert 1e-3 < errors["int8 weights"] < errors["int8 weights and activations"] < 0.02
    assert 0.02 < errors["fp8 weights"] < 0.04
    assert 0.06 < errors["NF4"] < errors["MXFP4"] < 0.15
    losses = [x[1] for x in results.values()]
    assert len(set(losses)) == len(losses)
    np.testing.assert_allclose(losses, losses[0], rtol=0.05)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-20])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "text").unlink(), "No such file"),
        (lambda f: (f / "text").write_text("short"), "has 5 tokens, but a sequence needs 33"),
        (lambda f: (f / "text").write_text(""), "has 0 tokens"),
        (lambda f: (f / "text").write_text(TEXT, "latin-1"), "not utf-8 text: see byte 11"),
        (lambda f: (f / "text").write_text("fox", "utf-16-le"), "holds NUL characters"),
        (lambda f: truncate(f / "model.safetensors"), "model.safetensors is cut short"),
        (lambda f: truncate(f / "config.json"), "config.json is damaged"),
        (lambda f: truncate(f / "tokenizer.json"), "tokenizer.json is damaged"),
        (lambda f: tiny_llama.write_tokenizer(f, 256 - ord("ä")), "id 256, but the model has 256"),
        (lambda f: tiny_llama.write_config(f, model_type="gpt2"), "model_type='gpt2'"),
        (lambda f: tiny_llama.write_config(f, rope_scaling={"type": "yarn"}), "rope_type='yarn'"),
        (lambda f: tiny_llama.write_config(f, num_hidden_layers=3), "lacks 'model.layers.2"),
        (lambda f: tiny_llama.write_config(f, num_hidden_layers=1), "has model.layers.1"),
        (lambda f: tiny_llama.write_config(f, tie_word_embeddings=False), "lacks 'lm_head.weight'"),
    ],
)
def test_bad_files_get_a_message(finetune, quantize, tmp_path, capsys, damage, message):
    damage(tmp_path)
    for example in (finetune, quantize):
        with pytest.raises(SystemExit, match="1"):
            example()
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_in_every_form(tmp_path, encoding, line_end):
    (tmp_path / "text").write_text(TEXT, encoding, newline=line_end)
    assert read_text(tmp_path / "text") == TEXT
