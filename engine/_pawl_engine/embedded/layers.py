"""Replaces a transformers model's linear layers and embeddings with ones that hold `Matrix` weights and apply LoRA."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from _pawl_core.modeling import adaptable_layers, recurrent_mixers
from _pawl_engine.embedded.lora import Adapter, Targets
from _pawl_engine.embedded.matrices import FittedInt8, Matrix, Table, as_head, as_matrix, as_table
from _pawl_engine.embedded.memory import drop_pages, trim_heap

# Sibling layers that read the same input, and so can be one matrix.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@dataclass
class StepState:
    """What all of a model's layers share."""

    # Which adapter applies to which tokens of the current step. None: to all.
    spans: list[tuple[Adapter, slice | None]] = field(default_factory=list)
    # The latest fused product, with its input and its parts.
    fused: "tuple[_Projection, Tensor, tuple[Tensor, ...]] | None" = None


@dataclass(eq=False)
class _Projection:
    """One or more linear layers, as one matrix."""

    name: str
    matrix: Matrix
    bias: Tensor | None
    widths: list[int]
    state: StepState

    def apply(self, x: Tensor) -> Tensor:
        """Maps [..., inputs] to [..., outputs]."""
        *leading, inputs = x.shape
        x = x.reshape(-1, inputs)
        y = self.matrix.multiply(x)
        if self.bias is not None:
            y += self.bias
        for adapter, span in self.state.spans:
            if pair := adapter.weights.get(self.name):
                source, target = (x, y) if span is None else (x[span], y[span])
                target.addmm_(torch.mm(source, pair[0]), pair[1])
        return y.view(*leading, -1)

    def part(self, x: Tensor, index: int) -> Tensor:
        """The first sibling to be given `x` computes the outputs of all."""
        fused = self.state.fused
        if fused is None or fused[0] is not self or fused[1] is not x:
            fused = self.state.fused = (self, x, self.apply(x).split_with_sizes(self.widths, -1))
        return fused[2][index].contiguous()


class _Unfitted:
    """Weights that wait for their first inputs, to be rounded for those."""

    def __init__(self, weights: list[Tensor], release: Callable[[Tensor], None]) -> None:
        self.weight = torch.empty(0, dtype=torch.int8)
        self._weights = weights
        self._release = release
        self._rounded: Matrix | None = None

    def multiply(self, x: Tensor) -> Tensor:
        return self.rounded(x).multiply(x)

    def rounded(self, sample: Tensor | None) -> Matrix:
        if self._rounded is None:
            weight = _stacked(self._weights)
            self._rounded = as_matrix(weight, "int8") if sample is None else FittedInt8(weight, sample)
            while self._weights:
                self._release(self._weights.pop())
        return self._rounded


class _Linear(nn.Module):
    def __init__(self, original: nn.Linear, projection: _Projection, index: int) -> None:
        super().__init__()
        weight = projection.matrix.weight
        self.weight = weight if weight.dtype == torch.float32 else _placeholder(original.weight)
        self.bias = original.bias
        self._projection = projection
        self._index = index if len(projection.widths) > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        return self._projection.apply(x) if self._index is None else self._projection.part(x, self._index)


class _Lookup(nn.Embedding):
    table: Table

    def forward(self, ids: Tensor) -> Tensor:
        return self.table.rows(ids)


def replace_layers(model: Any, dtype: str, state: StepState, sample: list[list[int]]) -> Targets:
    """Converts the weights to `dtype`, one layer at a time. All that is left of the model becomes float32."""
    converter = _Converter(model, dtype, state)
    converter.replace_vocabulary()
    adaptable, targets = list(adaptable_layers(model)), {}
    # In float32 each layer keeps a matrix of its own, so that even a model that reads its weights can be served.
    for group in [[name] for name in adaptable] if dtype == "float32" else _fusable_groups(model, adaptable):
        targets[group[0]] = {name: tuple(model.get_submodule(name).weight.shape) for name in group}
        converter.replace(group)
    # A GPU's kernels for recurrent layers read these weights themselves.
    if dtype != "float32" and model.device.type == "cpu":
        mixers = set(recurrent_mixers(model))
        for name, layer in list(model.named_modules()):
            parent, _, last = name.rpartition(".")
            is_projection = type(layer) is nn.Linear and last.startswith(("in_proj", "out_proj"))
            if is_projection and model.get_submodule(parent) in mixers:
                converter.replace([name])
    model.float()
    if dtype == "int8":
        converter.fit(sample)
    return targets


class _Converter:
    def __init__(self, model: Any, dtype: str, state: StepState) -> None:
        self._model = model
        self._dtype = dtype
        self._state = state
        self._projections: list[_Projection] = []
        self._users = Counter(weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False))

    def replace_vocabulary(self) -> None:
        """The embeddings and the output head, which share one table if they shared their weights."""
        head = self._model.get_output_embeddings()
        matrix: Matrix | None = None
        embeddings = [each for each in self._model.get_decoder().modules() if isinstance(each, nn.Embedding)]
        for embedding in embeddings if self._dtype != "float32" else ():
            weight = embedding.weight
            table = as_table(weight.data, self._dtype)
            matrix = table if weight is head.weight else matrix
            # A subclass, such as one that scales its rows, keeps its `forward`, whose `super()` is now `_Lookup`.
            kind = type(embedding)
            embedding.__class__ = _Lookup if kind is nn.Embedding else type(kind.__name__, (kind, _Lookup), {})
            del embedding.weight
            vars(embedding).update(table=table, weight=_placeholder(weight))
            self._release(weight)
        projection = self._projection("head", [head], matrix or as_head(head.weight.data, self._dtype))
        self._model.set_output_embeddings(_Linear(head, projection, 0))
        self._release(head.weight)

    def replace(self, names: list[str]) -> None:
        layers = [self._model.get_submodule(name) for name in names]
        # Rounding would change which experts a router picks, and its matrix is small.
        dtype = "float32" if "router" in names[0] or names[0].endswith(".gate") else self._dtype
        weights = [layer.weight.data for layer in layers]
        matrix = _Unfitted(weights, self._release) if dtype == "int8" else as_matrix(_stacked(weights), dtype)
        self._projections.append(projection := self._projection(names[0], layers, matrix))
        for index, (name, layer) in enumerate(zip(names, layers, strict=True)):
            self._model.set_submodule(name, _Linear(layer, projection, index))

    def fit(self, sample: list[list[int]]) -> None:
        """One pass over the sample rounds each matrix as its inputs arrive, so no float32 model is ever needed."""
        tokens = [token for sequence in sample for token in sequence]
        # Where positions start again, transformers starts a new sequence.
        positions = [position for sequence in sample for position in range(len(sequence))]
        ids, position_ids = torch.tensor([[tokens], [positions]], device=self._model.device)
        self._model(input_ids=ids, position_ids=position_ids, use_cache=False, logits_to_keep=1)
        for projection in self._projections:
            if isinstance(projection.matrix, _Unfitted):
                projection.matrix = projection.matrix.rounded(None)

    def _projection(self, name: str, layers: list[nn.Linear], matrix: Matrix) -> _Projection:
        bias = None
        if any(layer.bias is not None for layer in layers):
            parts: list[Tensor] = [
                each.weight.new_zeros(each.out_features) if each.bias is None else each.bias for each in layers
            ]
            bias = torch.cat(parts).float()
        return _Projection(name, matrix, bias, [layer.out_features for layer in layers], self._state)

    def _release(self, weight: Tensor) -> None:
        """A weight is part of a mapping of the whole checkpoint, which would stay resident until the last was done."""
        self._users[weight.data_ptr()] -= 1
        if self._dtype == "int8" and not self._users[weight.data_ptr()]:
            drop_pages(weight)
            trim_heap()


def _fusable_groups(model: Any, names: list[str]) -> list[list[str]]:
    groups: defaultdict[object, list[str]] = defaultdict(list)
    for name in names:
        parent, _, last = name.rpartition(".")
        siblings = next((each for each in _FUSED if last in each), last)
        groups[parent, siblings, model.get_submodule(name).in_features].append(name)
    return list(groups.values())


def _stacked(weights: list[Tensor]) -> Tensor:
    return torch.cat(weights) if len(weights) > 1 else weights[0]


def _placeholder(weight: Tensor) -> Tensor:
    """Models ask a weight for its shape, dtype and device. One that computes with it gets NaNs, which are noticed."""
    return torch.full((), torch.nan, device=weight.device).expand(weight.shape)
