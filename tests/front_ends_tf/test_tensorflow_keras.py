"""The layer in Keras models. scripts/test_toolkits.sh runs these on Keras 3, and again on tf_keras."""

import contextlib
import functools
import os
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from cupy_rnnt import TDT, MultiBlank
from cupy_rnnt.tensorflow import RNNTLoss, _added_loss, _layers, rnnt_loss
from support.expectations import assert_close, in_layout, ragged_batch
from support.reference import by_enumeration, random_batch

keras = tf.keras
LEGACY = os.environ.get("TF_USE_LEGACY_KERAS") == "1"
BATCH = random_batch([5, 4, 3, 5], [3, 1, 2, 0], 7)
RATE = 0.25


@functools.cache
def mirrored():
    """One for the process: TensorFlow confuses the collective operations of two."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def scope_of(replicas):
    return mirrored().scope() if replicas == 2 else contextlib.nullcontext()


def make_model(**options):
    """One weight for each class, which starts at 0 and is added to the logits."""
    inputs = [keras.Input((None, None, 7)), keras.Input((None,), dtype="int32")]
    inputs += [keras.Input((), dtype="int32"), keras.Input((), dtype="int32")]
    shift = keras.layers.Dense(7, kernel_initializer="identity", name="shift")
    return keras.Model(inputs, RNNTLoss(**{"blank": 0} | options)(shift(inputs[0]), *inputs[1:]))


def fit_one_step(model, loss_scale=None, **keywords):
    optimizer = keras.optimizers.SGD(RATE)
    if loss_scale is not None:  # Keras's own first scale overflows float16, which skips the step.
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=loss_scale)
    model.compile(optimizer, **keywords)
    history = model.fit(list(BATCH), batch_size=4, shuffle=False, verbose=0).history
    return np.float32(history["loss"][0]), model.get_layer("shift").bias.numpy()


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_fit_descends_the_mean_loss(reduction, replicas):
    with scope_of(replicas):
        loss, bias = fit_one_step(make_model(reduction=reduction))
    expected = by_enumeration(*BATCH, blank=0)
    assert_close(loss, expected.losses.mean())
    assert_close(bias, -RATE * expected.grad.sum((1, 2)).mean(0))


WEIGHTS = np.float32([0.5, 0, 2, 1])
DIVISORS = {"mean": 4, "none": 4, "sum": 1, "token_mean": 6}


def weighted(reduction, weights=WEIGHTS):
    """The loss, and the bias after one step."""
    expected, shares = by_enumeration(*BATCH, blank=0), weights / DIVISORS[reduction]
    return expected.losses @ shares, -RATE * shares @ expected.grad.sum((1, 2))


@pytest.mark.parametrize(
    ("reduction", "replicas", "eagerly"),
    [("mean", 1, False), ("none", 1, True), ("sum", 2, False), ("token_mean", 2, False)],
)
def test_sample_weight_scales_each_utterance_of_the_whole_batch(reduction, replicas, eagerly):
    with scope_of(replicas):
        model = make_model(reduction=reduction)
        model.compile(keras.optimizers.SGD(RATE), run_eagerly=eagerly)
    loss, bias = weighted(reduction)
    history = model.fit(list(BATCH), sample_weight=WEIGHTS, batch_size=4, shuffle=False, verbose=0).history
    assert_close(np.float32(history["loss"][0]), loss)
    assert_close(model.get_layer("shift").bias.numpy(), bias)


def test_weights_count_however_they_come(tmp_path):
    model, inputs = make_model(), tuple(BATCH)
    model.compile(keras.optimizers.SGD(0.0))
    dataset = tf.data.Dataset.from_tensors((inputs, np.zeros(4), WEIGHTS))
    found = [
        model.evaluate(inputs, None, 4, 0, WEIGHTS[:, None]),
        model.evaluate(dataset, verbose=0),
        model.test_on_batch(inputs, sample_weight=WEIGHTS),
        model.test_on_batch(inputs, sample_weight=WEIGHTS if LEGACY else WEIGHTS.tolist()),  # tf_keras takes no list.
        *model.fit(inputs, validation_data=(inputs, None, WEIGHTS), verbose=0).history["val_loss"],
    ]
    assert_close(np.float32(found), np.full(5, weighted("mean")[0]))
    assert_close(np.float32(model.evaluate(inputs, verbose=0)), weighted("mean", np.ones(4))[0])
    model.compile("sgd")  # After so many shapes of weights, tf_keras would trace for an unknown one.
    with pytest.raises(ValueError, match=r"sample_weight for rnnt_loss\w* must be \[B\]"):
        model.test_on_batch(inputs, sample_weight=np.ones((4, 5)))
    tf.train.Checkpoint(model=model).save(tmp_path / "checkpoint")  # Nothing of ours is left in the model.


def test_a_subclassed_model_that_makes_the_layer_late():
    class Late(keras.Model):
        def build(self, _):
            self.transducer = RNNTLoss(blank=0)

        def call(self, inputs):
            return self.transducer(*inputs)

    models = Late(), Late(), Late()
    for model in models:
        model.compile("sgd")
    with pytest.raises(ValueError, match="sample_weight cannot reach"):
        models[0].evaluate(tuple(BATCH), sample_weight=WEIGHTS, verbose=0)
    with pytest.raises(ValueError, match="sample_weight cannot reach"):
        models[2].fit(tuple(BATCH), validation_data=(tuple(BATCH), None, WEIGHTS), verbose=0)
    loss = models[1].evaluate(tuple(BATCH), np.zeros(4), sample_weight=WEIGHTS, verbose=0)
    assert_close(np.float32(loss), weighted("mean")[0])


def test_a_weight_of_zero_drops_an_utterance_with_no_alignment():
    model = make_model()
    model.compile(keras.optimizers.SGD(RATE))
    loss = model.train_on_batch(list(BATCH._replace(logit_lengths=np.array([5, 0, 3, 5]))), sample_weight=WEIGHTS)
    assert_close(np.float32(loss), weighted("mean")[0])
    assert_close(model.get_layer("shift").bias.numpy(), weighted("mean")[1])


def test_each_output_has_its_own_weights():
    single = make_model(name="transducer")
    zeros = keras.layers.Lambda(lambda lengths: tf.zeros_like(lengths, "float32")[:, None])(single.inputs[2])
    model = keras.Model(single.inputs, [zeros, single.output])
    model.compile("sgd", loss=["mae", None])
    loss = model.evaluate(
        list(BATCH), [np.ones((4, 1)), np.zeros(4)], sample_weight=[np.full(4, 3.0), WEIGHTS], verbose=0
    )
    assert_close(np.float32(np.ravel(loss)[0]), 3 + weighted("mean")[0])
    model.compile("sgd", loss=["mae", None], loss_weights=[0.3, 0.7])
    loss = model.evaluate(list(BATCH), [np.ones((4, 1)), np.zeros(4)], verbose=0)
    assert_close(np.float32(np.ravel(loss)[0]), 0.3 + 0.7 * weighted("mean", np.ones(4))[0])
    with pytest.raises(ValueError, match="Pass y"):
        model.evaluate(list(BATCH), sample_weight=[WEIGHTS, WEIGHTS], verbose=0)
    with pytest.raises(ValueError, match="none is for transducer"):
        model.compute_loss(y_pred=model(list(BATCH)), sample_weight={"ctc": WEIGHTS})


@pytest.mark.parametrize(("scale", "eagerly"), [(None, False), (None, True), (0.7, False)])
def test_a_compiled_loss_that_passes_the_layers_on_is_refused(scale, eagerly):
    model = make_model(reduction="none")
    model = model if scale is None else keras.Model(model.inputs, scale * model.output)
    model.compile("sgd", lambda _, loss: loss, run_eagerly=eagerly)
    for run in (model.fit, model.evaluate):
        with pytest.raises(ValueError, match=r"twice.*Leave loss= out of compile"):
            run(list(BATCH), np.zeros(4), verbose=0)


def test_a_transformed_output_is_refused_when_an_eager_step_trains_on_it():
    single = make_model(reduction="none")
    model = keras.Model(single.inputs, 0.7 * single.output)
    model.compile("sgd", lambda _, loss: loss, run_eagerly=True)
    with pytest.raises(ValueError, match=r"twice.*Leave loss= out of compile"):
        model.fit(list(BATCH), np.zeros(4), verbose=0)


def test_a_subclass_that_sums_its_own_losses_gets_them_weighted_or_is_refused():
    class Summing(keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return tf.add_n(self.losses)

    single = make_model()
    model = Summing(single.inputs, single.output)
    model.compile("sgd")
    if LEGACY:
        with pytest.raises(ValueError, match=r"Call super\(\)\.compute_loss"):
            model.evaluate(list(BATCH), sample_weight=WEIGHTS, verbose=0)
    else:
        assert_close(np.float32(model.evaluate(list(BATCH), sample_weight=WEIGHTS, verbose=0)), weighted("mean")[0])


def test_the_layer_is_refused_under_recompute_grad_in_a_loop_of_ones_own():
    layer, logits = RNNTLoss(blank=0), tf.constant(BATCH.logits)
    with pytest.raises(ValueError, match=r"runs under tf\.recompute_grad"):
        tf.recompute_grad(lambda logits: layer(logits, *BATCH[1:]))(logits)


def test_a_model_without_the_layer_is_left_alone():
    def clipped(x):
        if x > 1:  # Only AutoGraph can trace this.
            x = x * 0
        return x

    RNNTLoss(blank=0)
    seen = []
    callback = keras.callbacks.LambdaCallback(on_train_end=lambda _: seen.extend(tf.data.Dataset.range(3).map(clipped)))
    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    model.compile("sgd", "mae")
    assert model.evaluate(np.ones((4, 1)), np.zeros((4, 1)), sample_weight=WEIGHTS, verbose=0) == WEIGHTS.mean()
    model.add(keras.layers.Dense(1))
    model.compile("sgd", "mae")
    model.fit(np.ones((4, 1)), np.zeros((4, 1)), callbacks=[callback], verbose=0)
    assert seen == [0, 1, 0]


@pytest.mark.parametrize("reduction", DIVISORS)
def test_the_layer_reduces_as_the_function_does(reduction):
    huge = BATCH._replace(logits=np.where(np.arange(7) == 0, -5e37, 0) + BATCH.logits * 0)
    for batch in (BATCH, [array[:0] for array in BATCH], huge._replace(logits=huge.logits.astype(np.float32))):
        options = {"blank": 0, "reduction": reduction, "zero_infinity": True}
        np.testing.assert_allclose(RNNTLoss(**options)(*batch), rnnt_loss(*batch, **options), rtol=1e-6)


def test_keras_3_refuses_a_rematerialised_layer():
    with keras.RematScope(mode="list_of_layers", layer_names=["transducer"]):
        model = make_model(name="transducer")
    with pytest.raises(ValueError, match=r"transducer runs under.*outside the scope"):
        fit_one_step(model)


def test_export_is_refused_for_the_loss_and_works_for_the_network(tmp_path):
    model = make_model()
    fit_one_step(model)
    with pytest.raises(ValueError, match="Export the network without the loss"):
        model.export(tmp_path / "whole")
    network = keras.Model(model.inputs[0], model.get_layer("shift").output)
    network.export(tmp_path / "network")
    loaded = tf.saved_model.load(tmp_path / "network")
    assert_close(loaded.serve(BATCH.logits).numpy(), network(BATCH.logits).numpy())


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_mixed_precision_reaches_the_loss_uncast(half):
    keras.mixed_precision.set_global_policy(f"mixed_{half}")
    try:
        model = make_model()
    finally:
        keras.mixed_precision.set_global_policy("float32")
    with mock.patch.object(_layers, "rnnt_loss", side_effect=rnnt_loss) as spy:
        loss, bias = fit_one_step(model, loss_scale=1.0)
    assert {call.args[0].dtype.name for call in spy.call_args_list} == {half}
    assert model.output.dtype == "float32"
    dtype = tf.as_dtype(half).as_numpy_dtype
    expected = by_enumeration(BATCH.logits.astype(dtype), *BATCH[1:], blank=0)
    assert_close(loss, expected.losses.mean())
    rounding = np.abs(expected.grad).sum((1, 2)).mean(0) * RATE * 2.0 ** -{"float16": 10, "bfloat16": 7}[half]
    np.testing.assert_array_less(np.abs(bias + RATE * expected.grad.sum((1, 2)).mean(0)), rounding)


def test_float32_logits_stay_so_under_a_mixed_policy():
    layer = RNNTLoss(blank=0, reduction="none", dtype="mixed_float16")
    assert_close(layer(*BATCH).numpy(), by_enumeration(*BATCH, blank=0).losses)


def test_keras_3_turns_xla_off_for_the_layer():
    with pytest.warns(UserWarning, match="jit_compile"):
        loss, _ = fit_one_step(make_model(), jit_compile=True)
    assert_close(loss, by_enumeration(*BATCH, blank=0).losses.mean())


def test_a_compiled_loss_under_xla_names_the_cure():
    def loss(targets, logits):
        return rnnt_loss(logits, tf.cast(targets, tf.int32), *BATCH[2:], blank=0)

    model = keras.Sequential([keras.Input((5, 4, 7)), keras.layers.Dense(7)])
    model.compile("sgd", loss, jit_compile=True)
    with pytest.raises(RuntimeError, match=r"jit_compile=False to model\.compile"):
        model.train_on_batch(BATCH.logits, BATCH.targets)
    model.compile("sgd", loss, jit_compile=False)
    expected = by_enumeration(model(BATCH.logits).numpy(), *BATCH[1:], blank=0).losses.mean()
    assert_close(np.float32(model.train_on_batch(BATCH.logits, BATCH.targets)), expected)


@pytest.mark.parametrize("topology", ["modified", TDT([1, 2], sigma=0.05), MultiBlank([2, 4], sigma=0.1)], ids=str)
def test_a_keras_file_keeps_the_options(tmp_path, topology):
    options = {"blank": -1, "topology": topology, "delay_penalty": 0.1, "clamp": 0.5}
    make_model(reduction="none", **options).save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    assert {name: getattr(model.layers[-1], name) for name in options} == options
    batch = ragged_batch(blank=-1, topology=topology)
    assert_close(model.predict(list(batch), verbose=0), by_enumeration(*batch, **options).losses)


def test_a_band():
    batch, options = in_layout(ragged_batch(), "band")
    loss = RNNTLoss(blank=0, reduction="none")(*batch, **options)
    assert_close(loss.numpy(), by_enumeration(*batch, blank=0, **options).losses)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_mask_on_the_logits_is_dropped_in_silence():
    loss = RNNTLoss(blank=0, reduction="none")(keras.layers.Masking()(BATCH.logits), *BATCH[1:])
    assert_close(loss.numpy(), by_enumeration(*BATCH, blank=0).losses)


def test_a_bad_option_is_refused_when_the_layer_is_made():
    with pytest.raises(ValueError, match="reduction"):
        RNNTLoss(blank=0, reduction="sum_over_batch_size")


def test_this_is_the_keras_that_was_asked_for():
    assert RNNTLoss.__base__.__module__.partition(".")[0] == ("tf_keras" if LEGACY else "keras")


@pytest.mark.parametrize("version", ["3.5.0", "3.7.0"])
def test_keras_3_is_refused_before_it_averaged_added_losses_over_replicas(version):
    with mock.patch("keras.__version__", version), pytest.raises(RuntimeError, match=rf"3\.8 or later.*{version}"):
        RNNTLoss(blank=0)


def test_a_keras_that_lacks_a_method_is_left_as_it_was():
    class Incomplete:
        def fit(self): ...

        def evaluate(self): ...

    before = dict(vars(Incomplete))
    with mock.patch.object(keras, "Model", Incomplete), pytest.raises(AttributeError, match="compute_loss"):
        _added_loss.inform_models_of(Incomplete)
    assert vars(Incomplete) == before
