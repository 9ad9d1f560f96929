"""GRPO on SmolVLM with 8 samples an image, on Sapwood and on TRL: seconds a step and trained reply tokens a second.

Each side runs in a process of its own. The first step is warm-up and is left out. No image is used twice, neither side
cuts images into tiles, and both keep the vision tower and its projector frozen.
"""

import argparse
import random
import tempfile

from against_trl import GROUP, LEARNING_RATE, Workload, apart, trl_dtype, trl_steps, varied
from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_OPTIONS = {"do_image_splitting": False}


def row(number):
    chance, picture = random.Random(number), Image.new("RGB", (512, 512), "white")
    for _ in range(4):
        circle = (chance.randint(80, 432), chance.randint(80, 432), chance.randint(30, 80))
        ImageDraw.Draw(picture).regular_polygon(circle, chance.randint(3, 8), fill=tuple(chance.randbytes(3)))
    return {"prompt": [{"role": "user", "content": "Describe this picture in detail."}], "image": picture}


def run_sapwood(options, rows, output):
    import sapwood

    result = sapwood.Trainer(
        model=options.model,
        output=output,
        judges=[varied],
        data={"shuffle": False, "image_options": IMAGE_OPTIONS},
        rollout={"group_size": GROUP, "max_new_tokens": options.new_tokens},
        train={"steps": options.steps, "prompts_per_step": options.prompts, "learning_rate": LEARNING_RATE},
    ).fit(rows)
    return [(step["step_seconds"], step["trained_tokens"]) for step in result.metrics]


def run_trl(options, rows, output):
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(options.model, dtype=trl_dtype())
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    processor = transformers.AutoProcessor.from_pretrained(options.model, padding_side="left", **IMAGE_OPTIONS)
    workload = Workload(0, options.new_tokens, real_judge=False, trl_micro_batch=GROUP, prompts=options.prompts)
    return trl_steps(model, rows, workload, output, {"max_steps": options.steps}, processing_class=processor)


def measure(run, options):
    rows = [row(number) for number in range(options.steps * options.prompts)]
    with tempfile.TemporaryDirectory() as output:
        seconds, tokens = map(sum, zip(*run(options, rows, output)[1:]))
    return seconds / (options.steps - 1), tokens / seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a SmolVLM")
    parser.add_argument("--steps", type=int, default=3, help="a side, warm-up included")
    parser.add_argument("--prompts", type=int, default=4, help="images a step")
    parser.add_argument("--new-tokens", type=int, default=32)
    options, figures = parser.parse_args(), {}
    for side, run in {"trl": run_trl, "sapwood": run_sapwood}.items():
        figures[side] = apart(measure, run, options)
    print("| side | s a step | trained tokens/s |\n|---|---|---|")
    for side, (seconds, speed) in figures.items():
        print(f"| {side} | {seconds:.2f} | {speed:.1f} |")
    print(f"| ratio | | {figures['sapwood'][1] / figures['trl'][1]:.2f}x |")
