"""The fast way to decode: a prompt's keys and values are kept and read once for all its answers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ratchet.engines.protocol import Request
from ratchet.models.batches import pad
from ratchet.models.linear import suit_to_cpu
from ratchet.models.packing import Packed, logits_at

_FIRST_POSITIONS = 128


class PackedBatch:
    """The texts being written, one a row, with what the model remembers of them."""

    takes_latecomers = True

    def __init__(self, model: Any, device: torch.device, most_rows: int) -> None:
        suit_to_cpu(model)
        self._model = model
        self._device = device
        self._prompts, self._answers = _Cache(), _Cache(most_rows)
        self._prompt_of: list[int] = []

    def add(self, prompts: Sequence[Request]) -> torch.Tensor:
        """Append a row for each. Returns the logits of their first tokens."""
        self._prompt_of += [len(self._prompts.lengths) + row for row in range(len(prompts))]
        self._prompts.lengths += [len(prompt.token_ids) for prompt in prompts]
        self._answers.lengths += [0] * len(prompts)
        prefill = _Prefill([prompt.token_ids for prompt in prompts], self._device, self._prompts)
        ends = torch.tensor([places[-1] for places in prefill.places], device=self._device)
        return logits_at(self._model, prefill, ends)

    def keep(self, rows: Sequence[int]) -> None:
        """Go on with these rows, in the order of `fill_gaps`. One that is named again is copied."""
        self._answers.keep(rows)
        in_use = {self._prompt_of[row] for row in rows}
        self._prompts.keep(order := fill_gaps([int(each in in_use) for each in range(len(self._prompts.lengths))]))
        moved_to = {old: new for new, old in enumerate(order)}
        self._prompt_of = [moved_to[self._prompt_of[row]] for row in rows]

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """Extend each row by its token. Returns the logits of the next."""
        self._answers.lengths = [length + 1 for length in self._answers.lengths]
        return logits_at(self._model, _Step(tokens, self._prompts, self._answers, self._prompt_of))


class _Cache:
    """For each layer, keys and values in a tensor of shape [2, rows, heads, positions, channels], written in place."""

    def __init__(self, reserved_rows: int = 0) -> None:
        self.lengths: list[int] = []
        self._reserved_rows = reserved_rows
        self._layers: dict[int, torch.Tensor] = {}

    def view(self, layer: int, positions: int, like: torch.Tensor) -> torch.Tensor:
        """Of the rows in use. What a row holds past its length is finite, and otherwise arbitrary."""
        rows = len(self.lengths)
        if layer not in self._layers:
            shape = max(rows, self._reserved_rows), like.shape[1], max(positions, _FIRST_POSITIONS), like.shape[-1]
            self._layers[layer] = like.new_zeros(2, *shape)
        return self._with_room(layer, rows, positions)[:, :rows, :, :positions]

    def keep(self, rows: Sequence[int]) -> None:
        moves = [(new, old, self.lengths[old]) for new, old in enumerate(rows) if new != old and self.lengths[old]]
        for layer in self._layers:
            tensor = self._with_room(layer, len(rows))
            for new, old, length in moves:
                tensor[:, new, :, :length] = tensor[:, old, :, :length]
        self.lengths = [self.lengths[row] for row in rows]

    def _with_room(self, layer: int, rows: int, positions: int = 0) -> torch.Tensor:
        old = self._layers[layer]
        if rows > old.shape[1] or positions > old.shape[3]:
            room = old.shape[3] if positions <= old.shape[3] else positions * 3 // 2
            growth = (0, 0, 0, room - old.shape[3], 0, 0, 0, max(rows - old.shape[1], 0))
            self._layers[layer] = torch.nn.functional.pad(old, growth)
        return self._layers[layer]


class _Prefill(Packed):
    """New prompts, which go into the cache's last rows."""

    def __init__(self, prompts: Sequence[list[int]], device: torch.device, cache: _Cache) -> None:
        super().__init__(prompts, device)
        self._cache = cache

    def attend(self, layer: int, query: Any, key: Any, value: Any, scale: float, window: int | None) -> torch.Tensor:
        keys, values = self._cache.view(layer, max(map(len, self.places)), value)[:, -len(self.places) :]
        keys[:], values[:] = self.unpack(key), self.unpack(value)
        return super().attend(layer, query, key, value, scale, window)


class _Step:
    """One new token in each row. The rows of a prompt take seats at its table, and attend to it in one product."""

    def __init__(self, tokens: torch.Tensor, prompts: _Cache, answers: _Cache, prompt_of: list[int]) -> None:
        self._prompts, self._answers = prompts, answers
        tables: list[list[int]] = [[] for _ in prompts.lengths]
        seats = []
        for row, prompt in enumerate(prompt_of):
            seats.append(len(tables[prompt]))
            tables[prompt].append(row)
        self._tables, _ = pad(tables, tokens.device)  # an empty seat computes for row 0, and is not read
        self._table, self._seat = tokens.new_tensor(prompt_of), tokens.new_tensor(seats)
        self._rows = torch.arange(len(tokens), device=tokens.device)
        self._written = tokens.new_tensor(answers.lengths) - 1
        self._widths = [max(prompts.lengths), max(answers.lengths)]
        prompt_lengths = tokens.new_tensor(prompts.lengths)[self._table]
        self.ids, self.positions = tokens, prompt_lengths + self._written

        in_prompt, in_answer = (torch.arange(width, device=tokens.device) for width in self._widths)
        self._distances = torch.cat([self.positions[:, None] - in_prompt, self._written[:, None] - in_answer], 1)
        self._unused = torch.cat([in_prompt >= prompt_lengths[:, None], in_answer > self._written[:, None]], 1)
        self._biases: dict[int | None, torch.Tensor] = {}

    def attend(self, layer: int, query: Any, key: Any, value: Any, scale: float, window: int | None) -> torch.Tensor:
        prompt_keys, prompt_values = self._prompts.view(layer, self._widths[0], value)
        keys, values = self._answers.view(layer, self._widths[1], value)
        keys[self._rows, :, self._written], values[self._rows, :, self._written] = key.to(keys.dtype), value
        query = query.unflatten(1, (key.shape[1], -1))  # [rows, heads of keys, queries for each, channels]
        product = partial(_scores, scale=scale)
        scores = torch.cat([self._at_tables(product, query, prompt_keys.mT), product(query, keys.mT)], -1)
        on_prompt, on_answer = (scores + self._bias(window)).softmax(-1).to(value.dtype).split(self._widths, -1)
        return (self._at_tables(torch.matmul, on_prompt, prompt_values) + on_answer @ values).flatten(1, 2)

    def _at_tables(self, product: Callable[..., Any], of_rows: torch.Tensor, of_prompts: torch.Tensor) -> torch.Tensor:
        """Each row's product with its prompt's matrix."""
        seated = of_rows[self._tables].transpose(1, 2)
        products = product(seated.flatten(2, 3), of_prompts).unflatten(2, seated.shape[2:4])
        return products[self._table, :, self._seat]

    def _bias(self, window: int | None) -> torch.Tensor:
        if window not in self._biases:
            hidden = self._unused | (self._distances >= window) if window else self._unused
            self._biases[window] = torch.where(hidden, -torch.inf, 0.0)[:, None, None]
        return self._biases[window]


def _scores(queries: torch.Tensor, keys: torch.Tensor, scale: float) -> torch.Tensor:
    """In float32, as in the trainer's attention. bfloat16 would round a score of 300 to an even number."""
    if keys.dtype == torch.float32:
        return (queries * scale) @ keys
    left, right = queries.to(keys.dtype).flatten(0, 1), keys.flatten(0, 1)
    with torch.autocast(keys.device.type, enabled=False):
        scores = torch.bmm(left, right, out_dtype=torch.float32) if keys.is_cuda else left.float() @ right.float()
    return scores.mul_(scale).unflatten(0, queries.shape[:2])


def fill_gaps(copies: Sequence[int]) -> list[int]:
    """Each row as many times as `copies` says, in the order that moves fewest. A row that is copied is not replaced."""
    size = sum(copies)
    stays = [row < len(copies) and copies[row] > 0 for row in range(size)]
    spare = (row for row, count in enumerate(copies) for _ in range(count - (row < size)))
    return [row if stays[row] else next(spare) for row in range(size)]
