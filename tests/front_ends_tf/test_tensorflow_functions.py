"""What is particular to TensorFlow: tapes, graphs, XLA, strategies and memory. tests/losses has the rest."""

import gc
import inspect
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

import cupy_rnnt
import cupy_rnnt.tensorflow as ours
from cupy_rnnt.compat import warprnnt_tensorflow
from losses.test_errors import BATCH, WRONG_TYPES, WRONG_VALUES, assert_mentions, cases, refusal
from project.test_docs import python_of
from support import ROOT, python_path
from support.expectations import FLOAT_TYPES, LAYOUTS, assert_close, assert_same_bits, in_layout, ragged_batch
from support.reference import by_enumeration, random_batch

both_modes = pytest.mark.parametrize("mode", [lambda function: function, tf.function], ids=["eager", "graph"])


def step(function, floats=1, **options):
    def run(*tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors[:floats])
            loss = function(*tensors, **options)
        return loss, *tape.gradient(loss, tensors[:floats])

    return run


def tensors_of(arrays):
    return [tf.constant(array) for array in arrays]


def arrays_of(tensors):
    return [tensor.numpy()[...] for tensor in tensors]


def joiner_inputs():
    rng = np.random.default_rng(0)
    return [*(rng.normal(size=shape) for shape in [(3, 5, 6), (3, 4, 6), (7, 6), (7,)]), *BATCH[1:]]


def defaults_of(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", ["rnnt_loss", "joint_rnnt_loss", "ctc_loss"])
def test_keywords_and_defaults_are_the_array_front_ends(name):
    assert defaults_of(getattr(ours, name)) == defaults_of(getattr(cupy_rnnt, name))


def test_the_layer_has_the_options_of_the_function():
    assert defaults_of(ours.RNNTLoss.__init__)[1:-1] == defaults_of(cupy_rnnt.rnnt_loss)[4:-1]


@cases(WRONG_VALUES)
def test_wrong_values(backend, changes, phrases):
    assert_mentions(refusal(backend.rnnt_loss_and_grad, ValueError, changes), phrases)


@cases(WRONG_TYPES)
def test_wrong_types(backend, changes, phrases):
    assert_mentions(refusal(backend.rnnt_loss_and_grad, TypeError, changes), phrases)


@pytest.mark.parametrize(
    ("targets", "phrase"),
    [
        (tf.ragged.constant([[1, 2, 3], [1], [1, 2]]), "to_tensor"),
        (tf.sparse.from_dense(BATCH.targets), "to_dense"),
        (tf.constant(["one", "a", "to"]), "integers"),
    ],
    ids=["ragged", "sparse", "text"],
)
def test_tensors_that_are_no_arrays(targets, phrase):
    assert_mentions(refusal(ours.rnnt_loss, TypeError, {"targets": targets}), ["targets", phrase])


@pytest.mark.parametrize("case", ["too many frames", "no batch axis", "concatenated targets", "one length for all"])
def test_a_graph_reports_bad_input_when_it_runs(case):
    changes, phrases = WRONG_VALUES[case]
    tensors = tensors_of(BATCH._replace(**changes))
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        tf.function(step(ours.rnnt_loss, blank=0))(*tensors)
    assert_mentions(str(caught.value), phrases)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("ranks", [(4, 2, 1, 1), None], ids=["sizes", "ranks"])
def test_one_trace_serves_unknown_shapes(backend, ranks, dtype):
    shapes = [[None] * rank for rank in ranks] if ranks else [None] * 4
    signature = list(map(tf.TensorSpec, shapes, [dtype, tf.int32, tf.int32, tf.int32]))
    graph = tf.function(step(ours.rnnt_loss, blank=0, reduction="none"), input_signature=signature)
    for batch in (ragged_batch(dtype), random_batch([2, 6], [4, 0], 5, dtype=dtype)):
        with backend.active():
            losses, grad = arrays_of(graph(batch.logits, *(array.astype(np.int32) for array in batch[1:])))
        expected = by_enumeration(*batch, blank=0)
        assert grad.dtype == dtype
        assert_close(losses, expected.losses)
        assert_close(grad, expected.grad)
    assert graph.experimental_get_tracing_count() == 1


@pytest.mark.parametrize("batch", [3, None])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_graph_knows_the_shapes_of_the_results(reduction, batch):
    signature = [tf.TensorSpec((batch, *array.shape[1:]), array.dtype) for array in BATCH]
    graph = tf.function(step(ours.rnnt_loss, blank=0, reduction=reduction)).get_concrete_function(*signature)
    loss, grad = graph.structured_outputs
    assert (loss.shape.as_list(), grad.shape.as_list()) == ([batch] * (reduction == "none"), [batch, 5, 4, 7])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_in_a_graph(layout):
    batch, options = in_layout(ragged_batch(), layout)
    losses, grad = arrays_of(tf.function(step(ours.rnnt_loss, blank=0, reduction="none", **options))(*batch))
    expected = by_enumeration(*batch, blank=0, **options)
    assert_close(losses, expected.losses)
    assert_close(grad, expected.grad)


def test_ctc_in_a_graph_agrees_with_tensorflows():
    def theirs(logits, targets, logit_lengths, target_lengths):
        return tf.nn.ctc_loss(targets, logits, target_lengths, logit_lengths, logits_time_major=False, blank_index=0)

    logits = np.random.default_rng(0).standard_normal((2, 9, 5), np.float32)
    tensors = tensors_of([logits, [[1, 1, 2], [4, 3, 0]], [9, 6], [3, 2]])
    actual = tf.function(step(ours.ctc_loss, blank=0, reduction="none"))(*tensors)
    for one, other in zip(actual, step(theirs)(*tensors), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


@pytest.mark.parametrize("has_bias", [True, False])
def test_the_fused_joiner_in_a_graph_of_unknown_ranks(backend, has_bias):
    def fused(encoder, predictor, weight, bias, *transcripts):
        bias = bias if has_bias else None
        return ours.joint_rnnt_loss(encoder, predictor, weight, bias, *transcripts, blank=0, activation="tanh")

    def unfused(encoder, predictor, weight, bias, *transcripts):
        logits = tf.tanh(encoder[:, :, None] + predictor[:, None]) @ tf.transpose(weight)
        return ours.rnnt_loss(logits + bias if has_bias else logits, *transcripts, blank=0)

    tensors = tensors_of(joiner_inputs())
    graph = tf.function(step(fused, 3 + has_bias), input_signature=[tf.TensorSpec(None, t.dtype) for t in tensors])
    with backend.active():
        actual = arrays_of(graph(*tensors))
    for one, other in zip(actual, arrays_of(step(unfused, 3 + has_bias)(*tensors)), strict=True):
        assert_close(one, other)


@both_modes
def test_dropout_draws_a_seed_at_every_step_unless_it_is_given(mode):
    inputs, options = joiner_inputs(), {"blank": 0, "activation": "relu", "dropout": 0.5}
    runs = []
    for _ in range(2):
        tf.random.set_seed(1)
        run = mode(lambda: ours.joint_rnnt_loss(*inputs, **options))
        runs.append([float(run()) for _ in range(3)])
    tf.random.set_seed(None)
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 3
    seeded = mode(lambda seed: step(ours.joint_rnnt_loss, 4, seed=seed, **options)(*tensors_of(inputs)))
    loss, grads = cupy_rnnt.joint_rnnt_loss_and_grad(*inputs, seed=7, **options)
    for seed in (7, tf.constant(7), tf.Variable(7)):
        assert_same_bits(arrays_of(seeded(seed)), [loss, *grads])


@both_modes
@pytest.mark.parametrize("kind", [tf.Variable, tf.keras.Variable], ids=["tensorflow", "keras"])
def test_a_variable_a_gather_and_a_list_of_tensors(mode, kind):
    logits = kind(BATCH.logits)

    @mode
    def gradient(frames):
        with tf.GradientTape() as tape:
            losses = ours.rnnt_loss(logits, BATCH.targets, tf.unstack(frames), BATCH[3], blank=0, reduction="none")
            chosen = tf.gather(losses, [2, 0, 2])
        return tape.gradient(chosen, logits)

    expected = by_enumeration(*BATCH, blank=0).grad * np.reshape([1, 0, 2], (3, 1, 1, 1))
    assert_close(gradient(tf.constant(BATCH.logit_lengths)).numpy(), expected)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function, tf.recompute_grad], ids=["plain", "graph", "recomputed"])
def test_a_persistent_tape_round_the_call(wrap):
    logits = tf.constant(BATCH.logits)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(logits)
        loss = wrap(lambda x: ours.rnnt_loss(x, *BATCH[1:], blank=0, reduction="sum"))(logits)
    for _ in range(2):
        assert_close(tape.gradient(loss, logits).numpy(), by_enumeration(*BATCH, blank=0).grad)


@both_modes
@pytest.mark.parametrize("traced", [False, True], ids=["plain", "traced before"])
def test_recomputed_dropout_needs_a_seed_from_outside(mode, traced):
    inputs, options = joiner_inputs(), {"blank": 0, "activation": "tanh", "dropout": 0.5}
    model = tensors_of(inputs[:4])

    def recomputed(seed):
        def loss(*model):
            return ours.joint_rnnt_loss(*model, *inputs[4:], seed=seed, **options)

        if traced:
            loss = tf.function(loss)
            loss(*model)
        return mode(step(tf.recompute_grad(loss), 4))(*model)

    with pytest.raises(ValueError, match="outside the recomputed function"):
        recomputed(None)
    loss, grads = cupy_rnnt.joint_rnnt_loss_and_grad(*inputs, seed=7, **options)
    assert_same_bits(arrays_of(recomputed(tf.constant(7))), [loss, *grads])


@both_modes
def test_dropout_may_follow_a_recomputed_network(mode):
    def loss(encoder, *rest):
        return ours.joint_rnnt_loss(tf.recompute_grad(tf.tanh)(encoder), *rest, blank=0, activation="tanh", dropout=0.5)

    def plain(encoder, *rest):
        return ours.joint_rnnt_loss(tf.tanh(encoder), *rest, blank=0, activation="tanh", dropout=0.5)

    runs = []
    for function in (loss, plain):
        tf.random.set_seed(1)
        runs.append(arrays_of(mode(step(function))(*tensors_of(joiner_inputs()))))
    tf.random.set_seed(None)
    assert_same_bits(*runs)


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, tf.function, lambda f: lambda x: tf.cond(tf.size(x) > 0, lambda: f(x), lambda: 0.0)],
    ids=["directly", "nested", "in a branch"],
)
def test_a_saved_model_is_refused(tmp_path, wrap):
    module = tf.Module()
    loss = wrap(lambda x: ours.ctc_loss(x, [[1]], [2], [1], blank=0, reduction="sum"))
    module.loss = tf.function(lambda x: loss(x), input_signature=[tf.TensorSpec([None, 2, 3])])
    assert_close(module.loss(tf.zeros([1, 2, 3])).numpy(), np.log(3))  # Three of the nine paths.
    with pytest.raises(ValueError, match="Export the network without the loss"):
        tf.saved_model.save(module, tmp_path)
    assert not list(tmp_path.glob("*.pb"))


def test_a_persistent_tape_round_a_graph_of_the_fused_joiner():
    inputs, options = joiner_inputs(), {"blank": 0, "activation": "tanh"}
    model = tensors_of(inputs[:4])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(model)
        loss = tf.function(lambda *model: ours.joint_rnnt_loss(*model, *inputs[4:], **options))(*model)
    for _ in range(2):
        assert_same_bits(
            arrays_of(tape.gradient(loss, model)), cupy_rnnt.joint_rnnt_loss_and_grad(*inputs, **options)[1]
        )


@both_modes
def test_a_second_derivative_is_refused_only_when_it_is_asked_for(mode):
    logits, *transcripts = tensors_of(BATCH)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        _, grad = mode(step(ours.rnnt_loss, blank=0, reduction="sum"))(logits, *transcripts)
    assert_close(grad.numpy(), by_enumeration(*BATCH, blank=0).grad)
    with pytest.raises(tf.errors.InvalidArgumentError, match="no second derivative"):
        tape.gradient(grad, logits)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function(jit_compile=False)], ids=["directly", "nested"])
def test_xla_is_refused_with_the_cure(wrap):
    with pytest.raises(RuntimeError, match=r"XLA.*jit_compile=False"):
        tf.function(wrap(step(ours.rnnt_loss, blank=0)), jit_compile=True)(*tensors_of(BATCH))


def test_xla_may_compile_the_network():
    network = tf.function(lambda x: 2 * x, jit_compile=True)
    run = tf.function(step(lambda x, *rest: ours.rnnt_loss(network(x), *rest, blank=0, reduction="sum")))
    _, grad = run(*tensors_of([BATCH.logits / 2, *BATCH[1:]]))
    assert_close(grad.numpy(), 2 * by_enumeration(*BATCH, blank=0).grad)


def test_a_graph_passes_no_int32_which_would_move_it_to_the_cpu():
    tensors = tensors_of([BATCH.logits, *(array.astype(np.int32) for array in BATCH[1:])])
    graph = tf.function(step(ours.rnnt_loss, blank=0)).get_concrete_function(*tensors).graph
    calls = [op for op in graph.get_operations() if op.type == "EagerPyFunc"]
    assert len(calls) == 2
    assert tf.int32 not in [tensor.dtype for op in calls for tensor in (*op.inputs, *op.outputs)]


@both_modes
def test_each_replica_of_a_strategy(mode):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    batches = [BATCH, random_batch([2, 6], [4, 0], 7)]
    values = strategy.experimental_distribute_values_from_function(
        lambda context: tuple(tensors_of(batches[context.replica_id_in_sync_group]))
    )
    results = mode(lambda: strategy.run(step(ours.rnnt_loss, blank=0, reduction="none"), values))()
    for (losses, grad), batch in zip(strategy.experimental_local_results(results), batches, strict=True):
        expected = by_enumeration(*batch, blank=0)
        assert_close(losses.numpy(), expected.losses)
        assert_close(grad.numpy(), expected.grad)


def test_results_are_aligned_for_tensorflows_kernels():
    """These would abort the process."""
    for classes in range(2, 20):
        loss, grad = step(ours.rnnt_loss, blank=0)(*tensors_of(random_batch([3], [1], classes)))
        assert abs(float(tf.reduce_sum(grad * loss))) < 1e-4


@pytest.mark.parametrize("mode", ["eager", "graph", "graph under a tape"])
def test_many_steps_leak_nothing(mode):
    """The tensors are NumPy's memory, which tracemalloc sees: each step's logits come from the last gradient."""
    logits, *transcripts = tensors_of(random_batch([10, 8], [4, 3], 500))

    def loss(x):
        return ours.rnnt_loss(x, *transcripts, blank=0)

    run = {"eager": step(loss), "graph": tf.function(step(loss)), "graph under a tape": step(tf.function(loss))}[mode]
    used = []
    tracemalloc.start()
    try:
        for steps in (10, 100):
            for _ in range(steps):
                _, logits = run(logits)
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert used[1] - used[0] < logits.numpy().nbytes


@both_modes
@pytest.mark.parametrize("normalise", [tf.identity, tf.nn.log_softmax], ids=["logits", "log-probabilities"])
def test_warp_transducers_own_example(mode, normalise):
    acts = [
        [[0.1, 0.6, 0.1, 0.1, 0.1], [0.1, 0.1, 0.6, 0.1, 0.1], [0.1, 0.1, 0.2, 0.8, 0.1]],
        [[0.1, 0.6, 0.1, 0.1, 0.1], [0.1, 0.1, 0.2, 0.1, 0.1], [0.7, 0.1, 0.2, 0.1, 0.1]],
    ]

    def loss(acts, labels, frames, counts):
        return warprnnt_tensorflow.rnnt_loss(
            acts=normalise(acts), labels=labels, input_lengths=frames, label_lengths=counts
        )

    tensors = tensors_of([[acts], [[1, 2]], [2], [2]])
    losses, grad = arrays_of(mode(step(loss))(*tensors))
    assert_close(losses, [4.495666])
    assert_close(grad, by_enumeration(*arrays_of(tensors), blank=0).grad)


def test_the_drop_ins_blank_comes_fifth():
    batch = ragged_batch(blank=3)
    assert_close(warprnnt_tensorflow.rnnt_loss(*batch, 3).numpy(), by_enumeration(*batch, blank=3).losses)
    assert defaults_of(warprnnt_tensorflow.rnnt_loss)[4][::2] == ("blank_label", 0)


def test_the_manual_runs_without_pytorch_or_cupy(tmp_path):
    """Its blocks are marked "py", so that the test of the other pages, which has no TensorFlow, passes them by."""
    code = python_of((ROOT / "docs" / "tensorflow.md").read_text(encoding="utf-8").replace("```py\n", "```python\n"))
    assert "model.fit" in code
    script = tmp_path / "page.py"
    script.write_text(f"import sys; sys.modules.update(scipy=None, torch=None, cupy=None){code}", encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": python_path()}
    result = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "AutoGraph" not in result.stderr
