"""The fused joiner's hidden layer and output layer, on a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from cupy_rnnt._core.interfaces import Array, Gpu, Selection
from cupy_rnnt._core.joiner import Joiner, Layer
from cupy_rnnt._core.kept import Kept
from cupy_rnnt._core.specs import FLOAT_SIZES, ceil_div, round_up, sum_type
from cupy_rnnt._cuda import structs, tuning
from cupy_rnnt._cuda.kernels import BLOCK, JOIN_LANES, SUMMING_ROWS
from cupy_rnnt._cuda.plan import plan_for
from cupy_rnnt._cuda.stages import Stages


def layer_fields(device: Gpu[Array], layer: Layer[Array]) -> structs.Layer:
    assert layer.bias is not None
    assert layer.squared_norms is not None
    classes, size = layer.weight.shape
    weight, bias, squared_norms = map(device.address, (layer.weight, layer.bias, layer.squared_norms))
    return structs.Layer(weight=weight, bias=bias, squared_norms=squared_norms, classes=classes, size=size)


def joiner_fields(
    stages: Stages[Array], joiner: Joiner[Array], selection: Selection[Array] | None = None
) -> structs.HiddenLayer:
    (batch, max_frames, size), cutoffs = joiner.encoder.shape, joiner.cutoffs
    return structs.HiddenLayer(
        encoder=stages.device.share(joiner.encoder),
        predictor=stages.device.share(joiner.predictor),
        cells=stages.address(selection.cells) if selection else 0,
        places=stages.address(selection.places) if selection else 0,
        side_scales=stages.address(joiner.side_scales),
        **stages.upstream_fields(joiner.upstream),
        seed=joiner.seed,
        keep_scale=joiner.keep_scale,
        count=selection.cells.shape[0] if selection else 0,
        batch=batch,
        max_frames=max_frames,
        width=joiner.predictor.shape[1],
        size=size,
        first_utterance=joiner.first_utterance,
        has_copies=bool(joiner.copy_dropout),
        even_cutoff=cutoffs.even,
        odd_cutoff=cutoffs.odd,
    )


def layer(stages: Stages[Array], weight: Array, bias: Array | None, dtype: str) -> Layer[Array]:
    device, (classes, size), real = stages.device, weight.shape, sum_type(dtype)
    padded = round_up(classes, SUMMING_ROWS) if FLOAT_SIZES[dtype] == 2 else classes
    made = Layer(device.empty((padded, size), dtype), device.empty((padded,), dtype), device.empty((padded,), real))
    sources = {"weight": weight} | ({} if bias is None else {"bias": bias})
    sources = {name: device.contiguous(array) for name, array in sources.items()}
    given = {"bias": 0, "bias_type": 0, "classes": classes}
    for name, array in sources.items():
        given |= {name: device.share(array), f"{name}_type": list(FLOAT_SIZES).index(device.spec(array).dtype)}
    plan, grid = plan_for(tuning.CURRENT, dtype, real, size), (ceil_div(32 * padded, BLOCK),)
    stages.launch("layer", plan, device.stream(), grid, out=layer_fields(device, made), **given)
    return made


def recall(stages: Stages[Array], kept: Kept[Array], rows: Array, logits: Array) -> None:
    device, (count, classes), dtype = stages.device, logits.shape, stages.device.spec(logits).dtype
    buffers = {"kept_rows": kept.rows, "kept_logits": kept.logits, "chosen": rows, "logits": logits}
    given = {name: device.address(buffer) for name, buffer in buffers.items()}
    words = classes * FLOAT_SIZES[dtype] // 4  # A half type has an even number of classes: see ``layer``.
    plan = plan_for(tuning.CURRENT, dtype, sum_type(dtype), classes)
    blocks = kept.rows.shape[0]
    stages.launch("recall", plan, device.stream(), (blocks,), **given, count=count, words=words)


def join(stages: Stages[Array], joiner: Joiner[Array], selection: Selection[Array], hidden: Array) -> None:
    blocks = ceil_div(JOIN_LANES * selection.cells.shape[0], BLOCK)
    _launch(stages, "join", joiner, selection, blocks, hidden=stages.address(hidden))


def unjoin(
    stages: Stages[Array],
    joiner: Joiner[Array],
    selection: Selection[Array],
    d_hidden: Array,
    d_encoder: Array | None,
    d_predictor: Array | None,
) -> None:
    (_, max_frames, size), width = joiner.encoder.shape, joiner.predictor.shape[1]
    first, last = np.searchsorted(selection.ends, (1, selection.cells.shape[0])).tolist()
    vectors = ceil_div(size * FLOAT_SIZES[stages.device.spec(d_hidden).dtype], 16)
    lanes, utterances = min(max(vectors, 32), BLOCK), last + 1 - first
    blocks = sum(ceil_div(utterances * axis, BLOCK // lanes) for axis in (width, max_frames))
    buffers = {"d_hidden": d_hidden, "d_encoder": d_encoder, "d_predictor": d_predictor}
    given = {name: stages.address(buffer) for name, buffer in buffers.items()}
    _launch(
        stages, "unjoin", joiner, selection, blocks, **given, first_utterance=first, utterances=utterances, lanes=lanes
    )


def _launch(
    stages: Stages[Array], name: str, joiner: Joiner[Array], selection: Selection[Array], blocks: int, **given: Any
) -> None:
    fields, dtype = joiner_fields(stages, joiner, selection), stages.device.spec(joiner.encoder).dtype
    plan = plan_for(tuning.CURRENT, dtype, sum_type(dtype), fields.size, None, joiner.activation)
    stages.launch(name, plan, stages.device.stream(), (blocks,), joiner=fields, **given)
