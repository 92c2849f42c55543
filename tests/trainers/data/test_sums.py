"""The generated prompts."""

from trainers.data.sources.prompts import sums


def test_no_held_out_sum_is_trained_on_in_either_order():
    def pairs(source):
        return [frozenset(row["question"].removesuffix("?").split()[2::2]) for row in sums.rows(source)]

    training, held_out = pairs("builtin:gsm8k_sums"), pairs("builtin:gsm8k_sums/held_out")
    assert (len(training), len(held_out), set(training) & set(held_out)) == (61, 20, set())
