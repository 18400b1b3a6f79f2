"""Fine-tunes a Llama checkpoint on a text file with LoRA or QLoRA, and samples before and after."""

import argparse
import dataclasses
import math
import pathlib
import sys
import tempfile
from collections.abc import Sequence

import jax
import numpy as np

import jax_fused
import llama
import llama_checkpoint
import training
from text_data import batches, read_text


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    count, on_gpu = training.positive_integer, jax.default_backend() == "gpu"
    add = parser.add_argument
    add("text", type=pathlib.Path, help="the text file to learn from")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder")
    add("--output", type=pathlib.Path, help="a folder for the adapter, in PEFT's format")
    add("--steps", type=count, default=100 if on_gpu else 30, help="optimizer steps")
    add("--batch", type=count, default=8 if on_gpu else 2, help="sequences in a step")
    add("--length", type=count, default=512 if on_gpu else 128, help="tokens in a sequence")
    add("--rank", type=count, default=16, help="of each adapter")
    add(
        "--quantize",
        choices=["nf4", "int4", "mxfp4", "int8", "float8_e4m3fn"],
        help="the frozen projections; a quantised checkpoint is used as it is",
    )
    add("--learning-rate", type=float, default=1e-3, help="at the first step")
    add("--prompt", help="what the samples continue; if None, the start of the text")
    add("--sample-tokens", type=count, default=40, help="new tokens in a sample")
    add(
        "--dtype",
        choices=["bfloat16", "float32"],
        default="bfloat16" if on_gpu else "float32",
        help="of the frozen weights and the activations",
    )
    add("--implementation", choices=["triton", "interpret", "xla"], help="else chosen by platform")
    return parser


def main(argv: Sequence[str] | None = None) -> list[float]:
    parser = argument_parser()
    args = parser.parse_args(argv)
    if not 0 < args.learning_rate < math.inf:
        parser.error(f"--learning-rate {args.learning_rate} must be a finite number above 0.")
    try:
        text = read_text(args.text)
        folder = llama_checkpoint.find_folder(args.model)
        tokenizer = llama_checkpoint.load_tokenizer(folder)
        tokens = tokenizer.encode(text).ids
        data = batches(np.array(tokens), args.batch, args.length)
        model, weights = llama_checkpoint.load_model(folder, args.dtype)
        if args.quantize:
            weights = llama.quantized(weights, args.quantize)
        prompt = tokens[:16]
        if args.prompt is not None:
            prompt = llama_checkpoint.encode_prompt(tokenizer, args.prompt)
        llama_checkpoint.check_tokens(weights, tokens + prompt)
        if args.output:  # Find out now, and not after training.
            args.output.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=args.output).close()
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    model = dataclasses.replace(model, implementation=args.implementation)

    def print_sample(title: str, adapters: dict) -> None:
        sampled = training.sample(model, adapters, weights, prompt, args.sample_tokens)
        print(f"{title}: {tokenizer.decode(sampled)!r}", flush=True)

    adapters = llama.initial_adapters(weights, args.rank)
    print_sample("Before", adapters)
    with training.reporting_implementations():
        adapters, losses = training.train(
            model.loss, adapters, weights, data, steps=args.steps, learning_rate=args.learning_rate
        )
    print(training.describe_losses(losses))
    if args.output:
        config = {"base_model_name_or_path": args.model, "task_type": "CAUSAL_LM"}
        layers = llama.peft_layers(adapters, model.lora_scale)
        jax_fused.peft.save(args.output, layers, config=config)
        print(f"Saved the adapter to {args.output}.")
    print_sample("After", adapters)
    return losses


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # A sample may hold any character.
    main()
