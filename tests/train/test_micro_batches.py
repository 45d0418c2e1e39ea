import random

from hypothesis import given
from hypothesis import strategies as st

from ratchet.records import Example
from ratchet.train.micro_batches import MicroBatchItem, TokenBudget, duration, plan_rounds


def items_of(shapes):
    return [MicroBatchItem([Example([prompt] * prompt, [0] * length)], []) for prompt, length in shapes]


@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 60)), min_size=1, max_size=40).map(items_of),
    st.integers(1, 8),
    st.builds(TokenBudget, st.integers(1, 200), st.booleans()),
)
def test_each_item_is_planned_once_and_no_micro_batch_outgrows_both_the_budget_and_the_longest(items, ranks, budget):
    plan = plan_rounds(items, ranks, budget)
    micro_batches = [each for side_by_side in plan for each in side_by_side if each]
    assert all(len(side_by_side) == ranks and any(side_by_side) for side_by_side in plan)
    assert sorted(id(item) for each in micro_batches for item in each) == sorted(map(id, items))
    assert max(map(budget.cost, micro_batches)) <= max(budget.tokens, *(item.longest for item in items))


def test_ranks_hardly_wait_for_each_other_though_lengths_have_a_long_tail():
    chance, budget = random.Random(1), TokenBudget(2048, packed=True)
    items = items_of((1, min(int(chance.lognormvariate(6.5, 1)) + 1, 4096)) for _ in range(512))
    assert budget.computed(items) / (8 * duration(plan_rounds(items, 8, budget), budget)) > 0.95


def test_responses_to_a_long_prompt_stay_together():
    plan = plan_rounds(items_of((500 + k // 4, 10) for k in range(8)), 2, TokenBudget(2048, packed=True))
    assert [list(map(len, side_by_side)) for side_by_side in plan] == [[4, 4]]
