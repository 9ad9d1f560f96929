"""GRPO teaches SmolVLM to sort pictures into bins, by a rule that only the reward knows."""

import random

from PIL import Image, ImageDraw

import sapwood

QUESTION = "Which bin does this go in: A, B or C? Answer with one letter."
BINS = {"red": "B", "green": "C", "blue": "A"}


def draw(number):
    """A row with a shape of any kind, size and place. Its colour decides the bin."""
    chance, colour = random.Random(number), list(BINS)[number % 3]
    picture = Image.new("RGB", (256, 256), "white")
    circle = (chance.randint(80, 176), chance.randint(80, 176), chance.randint(40, 80))
    ImageDraw.Draw(picture).regular_polygon(circle, chance.randint(3, 8), chance.randint(0, 90), fill=colour)
    return {"prompt": QUESTION, "image": picture, "answer": BINS[colour]}


def shuffled(rows):
    """The control: the same rows, each with another row's picture."""
    others = random.Random(0).sample(rows, len(rows))
    return [row | {"image": other["image"]} for row, other in zip(rows, others)]


def correct(completion, answer):
    return float(completion.strip(" .") == answer)


def train(rows, output, seed=0):
    """The held-out accuracy before and after."""
    result = sapwood.Trainer(
        model="HuggingFaceTB/SmolVLM-256M-Instruct",
        output=output,
        seed=seed,
        # In this order each step has every colour. Whole, an image has 64 placeholders and not 1,088.
        data={"shuffle": False, "image_options": {"do_image_splitting": False}},
        judges=[correct],
        rollout={"group_size": 8, "max_new_tokens": 4},
        train={"steps": 44, "prompts_per_step": 6, "learning_rate": 5e-6},
    ).fit(rows, [draw(number) for number in range(100, 130)])
    return [row["accuracy"] for row in result.evaluations]


PICTURES = [draw(number) for number in range(24)]
TRAINING_SETS = {"pictures": PICTURES, "shuffled": shuffled(PICTURES)}

if __name__ == "__main__":
    for name, rows in TRAINING_SETS.items():
        before, after = train(rows, f"runs/{name}")
        print(f"Trained on {name}, held-out accuracy: {before:.0%} before, {after:.0%} after")
