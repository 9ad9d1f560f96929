import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sapwood
from sapwood.judges import UNPARSED, math
from sapwood.judges.math_answers import gold_answers, without_algebra

RIGHT = [
    *((reply, "#### 1,200") for reply in ["#### 1200", r"\boxed{1200}", "It is $1,200.", "... so 1,200.", "1200.00"]),
    *(
        (reply, "122")
        for reply in [
            "122",
            "59 + 63 = 122.",
            "59+63=122",
            "What is 59 + 63? 122",
            "The sum of 59 and 63: 122",
            "That would be 122. 59 + 63 is the",
            "The sum of 59 and 63 is 122.",
            "122 is the sum of 59 and 63.",
            "59 + 63 = 122.\n\nSo 59 + 6",
            "59 + 63 = 122, 59 + 63",
            "59 + 63 = 122\n122",
            "The answer is **122**, which is 2 more than 120.",
            "**Answer:** 59 + 63 = 122",
            "Answer:\n122",
            "<think>maybe 121</think><answer>122</answer>",
            "<answer>The sum is 122.</answer>",
            r"\boxed{121}. No, I forgot the carry: \boxed{122}",
            r"\boxed{122 \text{ cm}^2} in 2 steps",
            r"\boxed{x = 122}",
            r"\(59 + 63 = 122\)",
            r"$\boxed{\$122}$",
            "#### Step 1: add\nWe get 122!",
            "#### 1. Add them\nWe get 122",
            "1. Add 9 and 3.\n2. The total is 122 apples.",
            "From $59 and $63 she has $122.",
        ]
    ),
    ("It falls to −5 degrees", -5),
    ("a loss of -$5", "-5"),
    ("3 - 8 = -5", "-5"),
    ("1/2", 0.5),
    ("0.5 or 1/2", "1/2"),
    ("about 0.333333", "1/3"),
    ("25%", "25"),
    ("25%", "0.25"),
    ("3 million", 3_000_000),
    ("1e-05", 0.00001),
    (r"\boxed{1{,}200}", 1200.0),
    (r"\boxed{90^\circ}", "90"),
    ("2", ["two", "2"]),
    ("7", "007"),
    (r"\boxed{12cm}", "12"),
    ("3", "3rd"),
    ("#### 122!", "122"),
    ("18", "She makes 18 dollars."),
]
RIGHT_EXPRESSIONS = [
    (r"\boxed{\frac{1}{2}}", "0.5"),
    ("0.5", r"\frac{1}{2}"),
    (r"So it is $\dfrac{\sqrt{2}}{2}$.", r"\frac{1}{\sqrt{2}}"),
    (r"\boxed{(x+1)^2}", "x^2 + 2x + 1"),
    ("The answer is 1 + x^2.", "$x^2+1$"),
    (r"\boxed{2} and \boxed{1}", r"The roots are \boxed{1, 2}."),
    (r"\boxed{2^{10}}", 1024),
    (r"\boxed{1.2 \times 10^3}", 1200),
    (r"\boxed{\left( 3, \frac{\pi}{2} \right)}", r"(3, \pi/2)"),
    (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}"),
    (r"\boxed{y = 2x + 3}", "y=3+2x"),
    (r"\boxed{B}", "B"),
    ("sqrt(8)", r"2\sqrt{2}"),
    (r"\boxed{10x - 11y + z = 0}", "10x - 11y + z = 0"),
    ("The answer is $2x - y + 8 = 0$.", "2x - y + 8 = 0"),
    (r"\boxed{x^2 + y^2 = 25}", "y^2+x^2=25"),
    (r"\boxed{3}", "y = 3"),
    (r"\boxed{y = 1 + 2 = 3}", "y = 3"),
    (r"\boxed{2yx}", "2xy"),
    ("The answer is 3abc.", "3abc"),
    (r"\boxed{120}", "5!"),
    (r"\boxed{5!}", "5!"),
]
NOT_RIGHT = [
    "121", "1220", "-122", "0.122", "122.5", "1,122", "122.0000001", "x122", "122x", "59 + 63", "244/2", "1/122",
    "120, 121, 122", "120 121 122", "121\n122", "122, 123", "121 or 122", "122 or 123", "121 and 122", "120 to 122",
    "120-122", "121 apples or maybe 122 apples", "The answer is 122 or 123.", "The answer is 122, 123, 124",
    "59 + 63 = 121 or 122", "59 + 63 = 121, 122", "It is not 122.", "122 + 1", "122 +", "The sum of 59 and 122",
    r"\boxed{121} \boxed{122}", r"\boxed{122} or \boxed{123}", r"\boxed{121, 122}", r"\boxed{59 + 63}",
    r"\boxed{x = 121, x = 122}", r"\boxed{121}, though 122 is near", r"\sqrt{122}", r"$2^{122}$", r"\boxed{122\pi}",
    "#### 121 122", "<answer>121 or 122</answer>", "<think>122", "<think>122</think>No idea.", "9" * 50_000, "",
    "120, 121, and 122", "122, 123 and 124", "120, 121 and 122", "- 120\n- 121\n- 122",
]  # fmt: skip


def test_the_name_is_the_function():
    assert sapwood.judges.math(completion="... so 1,200.", answer="#### 1200") == 1.0


@pytest.mark.parametrize(("reply", "answer"), RIGHT)
def test_plain_numbers_need_no_algebra(reply, answer):
    assert without_algebra(reply, answer) == math(reply, answer) == 1.0


@pytest.mark.parametrize(("reply", "answer"), RIGHT_EXPRESSIONS)
def test_expressions(reply, answer):
    assert math(reply, answer) == 1.0
    assert math(r"\boxed{77z}", answer) == 0.0


@pytest.mark.parametrize("reply", NOT_RIGHT, ids=lambda reply: reply[:40])
def test_wrong_hedged_and_unworked_replies_earn_nothing(reply):
    assert math(reply, "122") == 0.0


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (r"\boxed{2}", "2xy"),
        (r"\boxed{3}", "3abc"),
        (r"\boxed{4ac}", "4ab"),
        (r"\boxed{2xy}", "2"),
        ("It is 2xy.", "2"),
        (r"\boxed{5}", "5!"),
        (r"\boxed{x - y = 5}", "x + y = 5"),
        (r"\boxed{x >= 3}", "3"),
        (r"\boxed{x != 3}", "3"),
    ],
)
def test_a_number_within_an_expression_is_not_the_expression(reply, answer):
    assert math(reply, answer) == 0.0


def test_a_sentence_cut_short_does_not_hide_the_answer_before_it():
    assert math("59 + 63 = 122.\n\nThe sum of 5", 122, "length") == 1.0
    assert math("The sum of 59 and 63 is 122", 122, "length") == 1.0
    assert math("Start from 122. The sum is 12", 122, "length") == 0.0
    assert math("To find the sum of 59 and 63, we", 63, "length") is UNPARSED


def test_unparsed_is_apart_from_wrong():
    assert math("I do not know.", 1) is UNPARSED
    assert math("2", 1) is not UNPARSED


def test_strict_asks_for_a_marked_answer():
    assert math("It is $1,200.", 1200, strict=True) is UNPARSED
    assert math("#### 1200", 1200, strict=True) == math(r"\boxed{1200}", 1200, strict=True) == 1.0


@pytest.mark.parametrize("answer", [None, "", " ", [], "Paris", "?", {"a": 1}, True, float("nan"), "Take 3, get 4."])
def test_unusable_answers_are_refused(answer):
    with pytest.raises(ValueError, match="no number or expression"):
        gold_answers(answer)


def test_agrees_with_the_gsm8k_labels(shared_data):
    rows = map(json.loads, (shared_data / "gsm8k/model_solutions.jsonl").read_text().splitlines())
    agreed = [
        math(entry["solution"], row["ground_truth"]) == entry["is_correct"]
        for row in rows
        for entry in row.values()
        if isinstance(entry, dict)
    ]
    assert len(agreed) == 2640
    assert sum(agreed) / len(agreed) >= 0.995


@given(st.lists(st.sampled_from(["1", "2", "3", " ", "\n", ", ", ". ", " or ", "=", "Answer: ", "#### ", "$", "+"])))
def test_no_reply_is_right_for_two_answers(pieces):
    scores = [without_algebra("".join(pieces), gold) for gold in (1, 2, 3, 11, 12, 13, 21, 22, 23)]
    assert scores.count(1.0) <= 1


@given(st.integers(-(10**9), 10**9), st.integers(-1, 1), st.sampled_from(["{}", "{:,}", "{}.0"]))
def test_plain_numbers_compare_as_in_math_verify(number, offset, style):
    from math_verify import parse, verify

    reply, gold = rf"\boxed{{{style.format(number)}}}", str(number + offset)
    assert without_algebra(reply, gold) == verify(parse(gold), parse(reply))


def test_plain_numbers_import_nothing_heavy():
    script = "import sys, sapwood; sapwood.judges.math('1', 1); assert not {'sympy', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
